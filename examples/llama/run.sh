#!/usr/bin/env bash
# Builds the example in build/, installing what that needs, and runs it. See docs/llama.md.
#
#   examples/llama/run.sh [-n RANKS] generate|train MODEL TEXT [NAME=VALUE]...
#
# STRIDEMESH_BUILD_DIR names another folder, and PYTHON an interpreter that has transformers.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../../launch/setup.sh"

folder=${STRIDEMESH_BUILD_DIR:-$root/build}
need_build_tools "$folder"
[[ -n ${PYTHON:-} ]] || need python3-venv python3 -c 'import ensurepip'
install_missing
[[ -n ${PYTHON:-} ]] || install_transformers

is_configured "$folder" || configure "$folder" -DSTRIDEMESH_BUILD_TESTS=OFF
build "$folder" --target stridemesh_command llama
TRANSFORMERS_NO_ADVISORY_WARNINGS=1 exec "${PYTHON:-$venv/bin/python}" -B "$root/examples/llama/run.py" "$folder/bin" "$@"
