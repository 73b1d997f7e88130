#!/usr/bin/env bash
# Builds in build/, installing what that needs, and runs the benchmark. See docs/performance.md.
#
#   bench/run.sh [--device cuda] [--only GROUP]... [--quick] [--update-docs]      more with --help
#
# STRIDEMESH_BUILD_DIR names another folder. PYTHON names an interpreter that already has nanobind,
# NumPy, PyTorch and mpi4py; then nothing is installed, and no network is needed.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../launch/setup.sh"

folder=${STRIDEMESH_BUILD_DIR:-$root/build}
python=$(command -v "${PYTHON:-}" || true)
if [[ -z ${PYTHON:-} ]]; then
  need_build_tools "$folder"
  need_test_tools
  install_missing
  install_python_packages
  python=$venv/bin/python
elif [[ -z $python ]]; then
  say "cannot find PYTHON=$PYTHON"
  exit 2
fi

options=(-DCMAKE_BUILD_TYPE=Release -DSTRIDEMESH_BUILD_BENCH=ON -DSTRIDEMESH_BUILD_PYTHON=ON)
if [[ $* == *cuda* ]]; then options+=(-DSTRIDEMESH_CUDA=ON); fi
is_configured "$folder" || options+=(-DSTRIDEMESH_BUILD_TESTS=OFF)
configure "$folder" "${options[@]}" -DPython_EXECUTABLE="$python"
build "$folder" --target bench

export PYTHONPATH=$folder/python${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -B "$root/bench/main.py" --build "$folder" "$@"
