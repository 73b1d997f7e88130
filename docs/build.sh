#!/usr/bin/env bash
# Builds the manual and both API references as one site, in build-docs/html. A warning, a broken
# link or a public C++ name without a comment is an error.
#
# The Python reference is read from the compiled module, so that is built first, unless
# STRIDEMESH_BUILD_DIR names a folder that has it.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../launch/setup.sh"

work=$root/build-docs
folder=$(realpath "${STRIDEMESH_BUILD_DIR:-$root/build}")

need doxygen has_program doxygen
need python3-venv python3 -c 'import ensurepip'
if [[ -z ${STRIDEMESH_BUILD_DIR:-} ]]; then
  need_build_tools
  need_test_tools
  install_missing
  install_python_packages
  configure "$folder" -DSTRIDEMESH_BUILD_PYTHON=ON -DPython_EXECUTABLE="$venv/bin/python"
  build "$folder" --target stridemesh_python
fi
install_missing
[[ -x $work/venv/bin/pip ]] || python3 -m venv "$work/venv"
"$work/venv/bin/pip" install --quiet --disable-pip-version-check -r "$root/docs/site/requirements.txt"

# Sphinx gets a copy of the checkout, since the pages link to its files and more pages are generated.
rm -rf "$work"/{source,html}
mkdir "$work/source"
tar -C "$root" --exclude='./build*' --exclude=./.git --exclude=./wheelhouse -c . | tar -C "$work/source" -x
PYTHONPATH=$folder/python "$work/venv/bin/sphinx-build" --quiet --fail-on-warning --jobs auto \
  --conf-dir "$work/source/docs/site" --doctree-dir "$work/source/.doctrees" "$work/source" "$work/html"
cp "$work/html/README.html" "$work/html/index.html"
say "open $work/html/index.html"
