# shellcheck shell=bash
# Installs what is missing, configures and builds. Scripts source it. It prints to stderr only.
#
# The scripts run under pipefail, so no pipe may end in a reader that stops early: the writer would
# die of SIGPIPE, now and then. Read the output into a variable instead.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
venv=$root/build-python
own_boost=$root/build-boost
system_prefixes=(/usr/local /usr)
torch_version=2.14.1
missing=()

say() { echo "stridemesh: $*" >&2; }

is_off() { [[ ${1,,} =~ ^(0|off|false|no|n)$ ]]; }

has_program() { command -v "$1" >/dev/null; }

# Sets `prefixes` to the folders in which CMake looks for packages.
list_prefixes() {
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  prefixes+=("${system_prefixes[@]}")
}

# Prints the header's path, wherever CMake would find its package.
find_header() {
  local prefix prefixes
  list_prefixes
  for prefix in "${prefixes[@]}"; do
    if [[ -f $prefix/include/$1 ]]; then
      echo "$prefix/include/$1"
      return
    fi
  done
  return 1
}

has_boost() {
  local header
  header=$(CMAKE_PREFIX_PATH=$own_boost/usr:${CMAKE_PREFIX_PATH:-} find_header boost/version.hpp) ||
    return
  (($(awk '/^#define BOOST_VERSION / {print $3}' "$header") >= 108100))
}

has_openblas() {
  local prefix prefixes
  list_prefixes
  for prefix in "${prefixes[@]}"; do
    compgen -G "$prefix/lib*/libopenblas.so*" || compgen -G "$prefix/lib/*/libopenblas.so*" && return
  done
  return 1
}

# cached FOLDER NAME: prints the value in the folder's CMake cache, if there is one.
cached() { [[ ! -f $1/CMakeCache.txt ]] || sed -n "s/^$2:[A-Z]*=//p" "$1/CMakeCache.txt"; }

# Prints a program's path. Debian's mpicxx and mpiexec are links that may lead to two different
# MPIs, and that change when another is installed, so it looks through those.
find_program() {
  local path link
  path=$(type -P "$1") && [[ -x $path ]] || return
  [[ $path == /* ]] || path=$PWD/$path
  link=$(readlink "$path") || true
  if [[ $link == */alternatives/* ]]; then readlink "$link"; else echo "$path"; fi
}

# find_mpicxx FOLDER: prints the compiler wrapper of the MPI that the user names, or else of the one
# that the folder was built with, or else of the first in sight.
find_mpicxx() {
  local prefixes name
  IFS=: read -ra prefixes <<<"${CMAKE_PREFIX_PATH:-}"
  local names=("$(cached "$1" MPI_CXX_COMPILER)" "${prefixes[@]/%//bin/mpicxx}" mpicxx)
  if [[ -n ${MPICXX:-}${MPI_HOME:-} ]]; then names=("${MPICXX:-$MPI_HOME/bin/mpicxx}"); fi
  for name in "${names[@]}"; do
    find_program "$name" && return
  done
  if [[ -n ${MPICXX:-}${MPI_HOME:-} ]]; then
    say "cannot find $name, the MPI that MPICXX or MPI_HOME names"
    return 2
  fi
}

# mpiexec_of MPICXX: prints the launcher beside the wrapper, such as mpiexec.mpich for mpicxx.mpich.
mpiexec_of() {
  local name=${1##*/} suffix=""
  if [[ $name == *.* ]]; then suffix=.${name#*.}; fi
  find_program "${1%/*}/mpiexec$suffix" || find_program "${1%/*}/mpirun$suffix"
}

# The wrapper is only asked for its flags: conda's would call a compiler that may not be installed.
has_mpi_header() {
  local word words
  read -ra words <<<"$("$1" -show 2>/dev/null)"
  for word in "${words[@]}"; do
    word=${word//\"/}
    [[ $word == -I* && -f ${word#-I}/mpi.h ]] && return
  done
  find_header mpi.h >/dev/null
}

# need_mpi FOLDER: completes the MPI that is there. Only a machine with none gets Open MPI.
need_mpi() {
  local mpicxx mpiexec
  mpicxx=$(find_mpicxx "$1") || exit
  if [[ -n $mpicxx ]] && has_mpi_header "$mpicxx"; then return; fi
  mpiexec=$(find_program mpiexec || find_program mpirun) || true
  case ${mpicxx:-$mpiexec} in
    *.mpich) missing+=(mpich libmpich-dev) ;;
    *.openmpi) missing+=(openmpi-bin libopenmpi-dev) ;;
    *)
      # Some compilers have MPI built in, such as Cray's.
      "${CXX:-g++}" -E -x c++ -include mpi.h /dev/null >/dev/null 2>&1 && return
      if [[ -n $mpicxx$mpiexec ]]; then
        say "${mpicxx:-$mpiexec} belongs to an MPI without mpicxx or mpi.h;" \
          "install its development files, or name another with MPICXX or MPI_HOME"
        exit 1
      fi
      missing+=(openmpi-bin libopenmpi-dev)
      ;;
  esac
}

has_python_headers() {
  python3 -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")'
}

has_gpu() {
  local listed
  listed=$(nvidia-smi -L 2>/dev/null) && [[ $listed == *GPU* ]]
}

# need PACKAGE CHECK...: notes the Debian package as missing unless the check passes.
need() {
  "${@:2}" >/dev/null 2>&1 || missing+=("$1")
}

can_install() { has_program apt-get && { ((EUID == 0)) || has_program sudo; }; }

# need_build_tools [FOLDER]
# shellcheck disable=SC2120
need_build_tools() {
  need_compilers
  need_mpi "${1:-$root/build}"
  need_libraries
}

need_compilers() {
  need g++ has_program "${CXX:-g++}"
  need cmake has_program cmake
  need ninja-build has_program ninja
}

need_libraries() {
  need libboost-dev has_boost
  need libhwy-dev find_header hwy/highway.h
  need zlib1g-dev find_header zlib.h
  need libopenblas0 has_openblas
  need libcli11-dev find_header CLI/CLI.hpp
  # The build can do without it.
  if can_install; then need libucx-dev find_header ucp/api/ucp.h; fi
}

need_test_tools() {
  need libgtest-dev find_header gtest/gtest.h
  need libgmock-dev find_header gmock/gmock.h
  need python3-venv python3 -c 'import ensurepip'
  need python3-dev has_python_headers
  need iproute2 test -x /sbin/ip
}

# Only examples/block_cyclic needs it, so it is left out where it would bring a second MPI, or
# where apt cannot install it.
need_scalapack() {
  has_program apt-get || return 0
  case "$(find_mpicxx "$root/build") ${missing[*]}" in
    *.openmpi\ * | *libopenmpi-dev*)
      need libscalapack-openmpi-dev compgen -G '/usr/lib/*/libscalapack-openmpi.so'
      ;;
  esac
}

# The tests' Python and its packages live in a venv of the project.
install_python_packages() {
  local wanted=$root/tests/requirements.txt
  cmp --quiet "$wanted" "$venv/requirements.txt" && "$venv/bin/python" -c '' && return
  say "installing the tests' Python packages in ${venv#"$root/"}/"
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
  if is_off "$wanted" || [[ -f $mark ]]; then return; fi
  if [[ ${wanted^^} == AUTO ]] && (($(df -Pk "$venv" | awk 'NR == 2 {print $4}') < 12 << 20)); then
    say "the PyTorch tests will be skipped: less than 12 GiB of disk are free"
    return
  fi
  say "installing PyTorch in ${venv#"$root/"}/ (4.3 GiB; STRIDEMESH_TORCH=OFF leaves it out)"
  if fetch_torch >&2; then
    touch "$mark"
    return
  fi
  "$venv/bin/pip" uninstall --quiet --yes torch >&2
  say "could not install PyTorch"
  [[ ${wanted^^} == AUTO ]]
}

# For the tokenizer of examples/llama, and as its peer. It needs no PyTorch.
install_transformers() {
  "$venv/bin/python" -c 'import jinja2, transformers' >/dev/null 2>&1 && return
  install_python_packages
  say "installing transformers in ${venv#"$root/"}/"
  "$venv/bin/pip" install --quiet --disable-pip-version-check 'transformers>=5,<5.28' jinja2 >&2
}

# Prints the package with the headers of Boost. Debian 12's default is too old, but it has a newer one.
boost_package() {
  local needs
  needs=$(apt-cache depends libboost-dev 2>/dev/null) || true
  if [[ $needs =~ libboost1\.([0-9]+)-dev ]] && ((BASH_REMATCH[1] >= 81)); then
    echo "${BASH_REMATCH[0]}"
  else
    echo libboost1.81-dev
  fi
}

run_apt() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" "$@"
}

# unpack_packages FOLDER PACKAGE...: puts their files there, and does not install them.
unpack_packages() {
  local draft=$1.partial file
  rm -rf "$1" "$draft"
  mkdir "$draft"
  (
    cd "$draft" && apt-get -qq -o APT::Sandbox::User="$(id -un)" download "${@:2}" || exit
    for file in ./*.deb; do dpkg-deb --extract "$file" . && rm "$file" || exit; done
  ) >&2 || return
  mv "$draft" "$1"
}

# To install a newer Boost, apt would remove the old one and all that needs it.
unpack_boost() {
  local package
  package=$(boost_package)
  say "the installed Boost is older than 1.81; it stays, and $package goes into build-boost/"
  if ! unpack_packages "$own_boost" "$package"; then
    say "could not fetch $package; put Boost 1.81 or later in CMAKE_PREFIX_PATH"
    exit 1
  fi
}

install_missing() {
  ((${#missing[@]} > 0)) || return 0
  if ! can_install; then
    say "please install these packages (Debian's names; Boost 1.81 or later): ${missing[*]}"
    exit 1
  fi
  say "installing missing packages: ${missing[*]}"
  run_apt update >&2 || say "could not update the package lists; trying the old ones"
  local package packages=()
  for package in "${missing[@]}"; do
    if [[ $package != libboost-dev ]]; then
      packages+=("$package")
    elif find_header boost/version.hpp >/dev/null; then
      unpack_boost
    else
      packages+=("$(boost_package)")
    fi
  done
  missing=()
  ((${#packages[@]} > 0)) || return 0
  if ! run_apt install -y --no-install-recommends --no-remove "${packages[@]}" >/dev/null; then
    say "could not install them; please run: apt-get install ${packages[*]}"
    exit 1
  fi
}

is_configured() { [[ -f $1/build.ninja || -f $1/Makefile ]]; }

# has_chosen_mpi FOLDER: whether it was configured with the MPI that `configure` would give it.
has_chosen_mpi() {
  local mpicxx
  mpicxx=$(find_mpicxx "$1") || exit
  [[ -z $mpicxx || $mpicxx == "$(find_program "$(cached "$1" MPI_CXX_COMPILER)")" ]]
}

# configure FOLDER [CMAKE OPTION]...
configure() {
  local options=(--log-level=WARNING) mpicxx mpiexec
  if [[ ! -f $1/CMakeCache.txt ]]; then
    options+=(-G Ninja)
    if has_program ccache; then options+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache); fi
  fi
  if ! has_chosen_mpi "$1"; then
    mpicxx=$(find_mpicxx "$1")
    # CMake would keep the headers, libraries and launcher of the MPI that it found before.
    options+=(-U 'MPI_*' -U MPIEXEC_EXECUTABLE -DMPI_CXX_COMPILER="$mpicxx")
    if mpiexec=$(mpiexec_of "$mpicxx"); then options+=(-DMPIEXEC_EXECUTABLE="$mpiexec"); fi
  fi
  cmake -S "$root" -B "$1" "${options[@]}" "${@:2}" >&2
}

# build FOLDER [CMAKE --build OPTION]...
# With relative paths, ccache shares objects among build folders and checkouts.
build() {
  CCACHE_BASEDIR=${CCACHE_BASEDIR:-$root} cmake --build "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}" "${@:2}" >&2
}
