#!/usr/bin/env bash
# Builds a self-contained wheel in wheelhouse/, installing what that needs. See docs/building.md.
#
#   launch/wheel.sh [PYTHON]...
#
# It builds one for each interpreter, by default python3. That of Python 3.12 or later serves every
# version from 3.12 on. STRIDEMESH_CUDA=OFF in the environment leaves CUDA out.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/setup.sh"

mpi_headers=$root/build-mpi-headers
own_cuda=$root/build-cuda
export STRIDEMESH_CUDA=${STRIDEMESH_CUDA:-ON}
pip_install=(-m pip install --quiet --disable-pip-version-check)

has_cuda() { ! is_off "$STRIDEMESH_CUDA"; }

# They are only unpacked: to install an MPI could change which one this machine's mpiexec is.
fetch_mpi_headers() {
  [[ ! -d $mpi_headers ]] || return 0
  apt-cache show libmpich-dev >/dev/null 2>&1 || run_apt update >&2
  unpack_packages "$mpi_headers" libopenmpi-dev libmpich-dev
}

# find_nccl PYTHON: sets NCCL_ROOT. Most toolkits lack it, and the wheel would then never use NCCL.
find_nccl() {
  [[ -z ${NCCL_ROOT:-} ]] || return 0
  export NCCL_ROOT=$own_cuda/nccl/nvidia/nccl
  [[ -d $NCCL_ROOT ]] || "$1" "${pip_install[@]}" --target "$own_cuda/nccl" nvidia-nccl-cu13==2.28.9 >&2
}

# find_cuda PYTHON: sets CUDAToolkit_ROOT, to NVIDIA's wheels on a machine that has no toolkit.
find_cuda() {
  if [[ -n ${CUDAToolkit_ROOT:-} ]]; then return; fi
  if has_program nvcc; then # It may be a wrapper, so it is asked where its toolkit is.
    export CUDAToolkit_ROOT
    CUDAToolkit_ROOT=$(realpath "$(nvcc --dryrun -E none.cu 2>&1 | sed -n 's/^#\$ TOP=//p')")
    return
  fi
  export CUDAToolkit_ROOT=$own_cuda/nvidia/cu13
  [[ ! -e $CUDAToolkit_ROOT/lib64 ]] || return 0
  say "installing the CUDA toolkit in build-cuda/ (STRIDEMESH_CUDA=OFF leaves it out)"
  "$1" "${pip_install[@]}" --upgrade --target "$own_cuda" \
    'cuda-toolkit[cccl,cublas,cudart,nvcc,nvtx]==13.0.3' >&2
  # CMake and nvcc look for the names that NVIDIA's installer makes.
  ln -sf libcudart.so.13 "$CUDAToolkit_ROOT/lib/libcudart.so"
  ln -sf libcublas.so.13 "$CUDAToolkit_ROOT/lib/libcublas.so"
  ln -s lib "$CUDAToolkit_ROOT/lib64"
}

# add_notices PACKAGES FOLDER: those of all that the wheel holds, as a library or compiled in.
add_notices() {
  local boost package
  mkdir -p "$2"
  for package in libcli11-dev libgfortran5 libgomp1 libhwy-dev libopenblas0; do
    cp "/usr/share/doc/$package/copyright" "$2/$package.txt"
  done
  cp /usr/share/common-licenses/{Apache-2.0,GPL-3,LGPL-2.1} "$2" # The files above refer to these.
  boost=$(compgen -G "$own_boost/usr/share/doc/libboost1*-dev/copyright" ||
    compgen -G '/usr/share/doc/libboost1*-dev/copyright')
  cp "${boost##*$'\n'}" "$2/boost.txt"
  cp "$1"/nanobind-*.dist-info/licenses/LICENSE "$2/nanobind.txt"
  sed '/\*\//q' "$1/nanobind/ext/robin_map/include/tsl/robin_map.h" >"$2/robin-map.txt"
  cp "$1"/apache_tvm_ffi-*.dist-info/licenses/LICENSE "$2/dlpack.txt"
  has_cuda || return 0
  # The CUDA runtime is linked in, with CCCL and NVTX.
  local terms folders=("$CUDAToolkit_ROOT/")
  [[ $CUDAToolkit_ROOT != "$own_cuda"/* ]] || folders=("$own_cuda")
  mapfile -t terms < <(find "${folders[@]}" /usr/share/doc/cuda-cudart* -maxdepth 4 -type f \( \
    -name EULA.txt -o -path '*/cuda-cudart-1*/copyright' -o \
    -regex '.*/nvidia_\(cuda_runtime\|cuda_cccl\|nvtx\)-.*/License.txt' \) 2>/dev/null)
  if ((${#terms[@]} == 0)); then
    say "cannot find the licence of the CUDA toolkit in $CUDAToolkit_ROOT"
    exit 1
  fi
  cat "${terms[@]}" >"$2/cuda.txt"
}

# build_wheel PYTHON
build_wheel() {
  local tag
  tag=$("$1" -c 'import sys; print("cp%d%d" % sys.version_info[:2])')
  local folder=$root/build-wheel-$tag
  local tools=$folder/venv work=$folder/wheel
  [[ -x $tools/bin/pip ]] || "$1" -m venv "$tools"
  "$tools/bin/python" "${pip_install[@]}" --constraint "$root/tests/requirements.txt" \
    apache-tvm-ffi nanobind scikit-build-core auditwheel==6.8.2 patchelf==0.19.3.0 wheel==0.48.0 >&2
  local PATH=$tools/bin:$PATH
  if has_cuda; then
    find_cuda "$tools/bin/python"
    find_nccl "$tools/bin/python"
  fi

  say "building for $tag in ${folder#"$root/"}/"
  local headers=("$mpi_headers"/usr/lib/*/openmpi/include "$mpi_headers"/usr/include/*/mpich)
  rm -rf "$work"
  CCACHE_BASEDIR=$root CMAKE_CXX_COMPILER_LAUNCHER=ccache pip wheel --disable-pip-version-check \
    --no-deps --no-build-isolation --wheel-dir "$work/built" \
    --config-settings build-dir="$folder" --config-settings cmake.define.STRIDEMESH_LINK_MPI=OFF \
    --config-settings cmake.define.STRIDEMESH_MANYLINUX=ON \
    --config-settings cmake.define.CMAKE_REQUIRE_FIND_PACKAGE_NCCL=ON \
    --config-settings cmake.define.STRIDEMESH_MPI_HEADERS="${headers[0]};${headers[1]}" "$root" >&2

  # auditwheel bundles only what is linked, and the library loads OpenBLAS by itself.
  wheel unpack --dest "$work/unpacked" "$work"/built/*.whl >/dev/null
  local unpacked=("$work"/unpacked/*)
  local openblas=${unpacked[0]}/stridemesh/lib/libstridemesh_openblas.so
  cp "$(cached "$folder" STRIDEMESH_OPENBLAS_LIBRARY)" "$openblas"
  patchelf --set-soname "${openblas##*/}" "$openblas"
  add_notices "$tools"/lib/python*/site-packages "$(echo "${unpacked[0]}"/*.dist-info)/licenses/bundled"
  wheel pack --dest-dir "$work" "${unpacked[0]}" >/dev/null
  # What OpenBLAS needs must lie beside it; see kernels/cpu/compute/load_openblas.cpp.
  auditwheel repair --lib-sdir /lib --wheel-dir "$work/repaired" "$work"/*.whl 2>"$work/auditwheel.log" ||
    { cat "$work/auditwheel.log" >&2 && exit 1; }
  mkdir -p "$root/wheelhouse"
  local repaired=("$work"/repaired/*.whl)
  mv "${repaired[0]}" "$root/wheelhouse"
  echo "$root/wheelhouse/${repaired[0]##*/}"
}

if [[ ${1:-} == --help || ${1:-} == -h ]]; then exec sed -n '2,7s/^# \?//p' "$0"; fi
if ! has_program apt-get; then
  say "this bundles libraries from Debian's packages, so it needs Debian 12 or Ubuntu 24.04 or later"
  exit 1
fi
for python; do
  has_program "$python" || { say "there is no Python '$python'; see --help" && exit 2; }
done
if (($# == 0)); then
  set -- python3
  need python3-venv python3 -c 'import ensurepip'
  need python3-dev has_python_headers
fi
need_compilers
need_libraries
need ccache has_program ccache
install_missing
fetch_mpi_headers
for python; do build_wheel "$python"; done
