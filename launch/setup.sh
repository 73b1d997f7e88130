# shellcheck shell=bash
# Installs what is missing, configures and builds. Scripts source it. It prints to stderr only.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build-python
torch_version=2.14.1
missing=()

say() { echo "stridemesh: $*" >&2; }

has_program() { command -v "$1" >/dev/null; }

# Prints the header's path, wherever CMake would find its package.
find_header() {
  local prefix prefixes
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  for prefix in "${prefixes[@]}" /usr/local /usr; do
    if [[ -f $prefix/include/$1 ]]; then
      echo "$prefix/include/$1"
      return
    fi
  done
  return 1
}

has_boost() {
  local header
  header=$(find_header boost/version.hpp) || return
  (($(awk '/^#define BOOST_VERSION / {print $3}' "$header") >= 108100))
}

has_openblas() {
  local prefix prefixes
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  for prefix in "${prefixes[@]}" /usr/local /usr; do
    compgen -G "$prefix/lib*/libopenblas.so*" || compgen -G "$prefix/lib/*/libopenblas.so*" && return
  done
  return 1
}

has_python_headers() {
  python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

has_gpu() { nvidia-smi -L 2>/dev/null | grep -q GPU; }

# need PACKAGE CHECK...: notes the Debian package as missing unless the check passes.
need() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

need_build_tools() {
  need g++ has_program "${CXX:-g++}"
  need cmake has_program cmake
  need ninja-build has_program ninja
  need openmpi-bin has_program mpirun
  need libopenmpi-dev mpicxx -E -x c++ -DOMPI_SKIP_MPICXX -include mpi.h /dev/null
  need libboost-dev has_boost
  need libhwy-dev find_header hwy/highway.h
  need libopenblas0 has_openblas
  need libcli11-dev find_header CLI/CLI.hpp
}

need_test_tools() {
  need libgtest-dev find_header gtest/gtest.h
  need libgmock-dev find_header gmock/gmock.h
  need python3-venv python3 -c 'import ensurepip'
  need python3-dev has_python_headers
  need iproute2 test -x /sbin/ip
}

# The tests' Python and its packages live in a venv of the project.
install_python_packages() {
  local wanted=$root/tests/requirements.txt
  cmp --quiet "$wanted" "$venv/requirements.txt" && "$venv/bin/python" -c '' && return
  say "installing the tests' Python packages in build-python/"
  python3 -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --disable-pip-version-check -r "$wanted" >&2
  cp "$wanted" "$venv/requirements.txt"
}

# PyTorch's wheel cannot load without 3 GiB of CUDA libraries. Its compiler, Triton, stays out.
fetch_torch() {
  local pip=("$venv/bin/pip" install --quiet --disable-pip-version-check --no-cache-dir --no-compile)
  "${pip[@]}" --no-deps "torch==$torch_version" || return
  sed -n 's/^Requires-Dist: //p' "$venv"/lib/*/site-packages/torch-*.dist-info/METADATA |
    grep -Ev '^(triton|cuda-bindings)|extra ==' >"$venv/torch-needs.txt"
  "${pip[@]}" --no-warn-conflicts -r "$venv/torch-needs.txt" || return
  # Byte-compiles what the tests import, which each rank would do again otherwise.
  env -u PYTHONDONTWRITEBYTECODE "$venv/bin/python" -c \
    'import torch._dynamo, torch.distributed.fsdp, torch.distributed.run'
}

# STRIDEMESH_TORCH is ON, OFF or AUTO: if there is room. The tests that need it skip without.
install_torch() {
  local wanted=${STRIDEMESH_TORCH:-AUTO} mark=$venv/torch-$torch_version
  [[ $wanted == OFF || -f $mark ]] && return
  if [[ $wanted == AUTO ]] && (($(df -Pk "$venv" | awk 'NR == 2 {print $4}') < 12 << 20)); then
    say "the PyTorch tests will be skipped: less than 12 GiB of disk are free"
    return
  fi
  say "installing PyTorch in build-python/ (4.3 GiB; STRIDEMESH_TORCH=OFF leaves it out)"
  if fetch_torch >&2; then
    touch "$mark"
    return
  fi
  "$venv/bin/pip" uninstall --quiet --yes torch >&2
  say "could not install PyTorch"
  [[ $wanted == AUTO ]]
}

install_missing() {
  ((${#missing[@]} > 0)) || return 0
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  if ! has_program apt-get || ! has_program "${apt[0]}"; then
    say "please install these packages (Debian's names; Boost 1.81 or later): ${missing[*]}"
    exit 1
  fi
  say "installing missing packages: ${missing[*]}"
  "${apt[@]}" update >&2 || say "could not update the package lists; trying the old ones"
  # Debian 12's default Boost is too old, but it has a newer one too.
  if apt-cache depends libboost-dev 2>/dev/null | grep -q 'libboost1\.7'; then
    missing=("${missing[@]/libboost-dev/libboost1.81-dev}")
  fi
  if ! "${apt[@]}" install -y --no-install-recommends --no-remove "${missing[@]}" >/dev/null; then
    say "could not install them; please run: apt-get install ${missing[*]}"
    exit 1
  fi
  missing=()
}

is_configured() { [[ -f $1/build.ninja || -f $1/Makefile ]]; }

# configure FOLDER [CMAKE OPTION]...
configure() {
  local options=(--log-level=WARNING)
  if [[ ! -f $1/CMakeCache.txt ]]; then
    options+=(-G Ninja)
    if has_program ccache; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  fi
  cmake -S "$root" -B "$1" "${options[@]}" "${@:2}" >&2
}

# build FOLDER [CMAKE --build OPTION]...
build() {
  cmake --build "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${@:2}" >&2
}
