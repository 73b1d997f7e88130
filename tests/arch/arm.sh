#!/usr/bin/env bash
# Builds the library for 64-bit Arm, and runs the tests of its CPU kernels under qemu-user.
#
#   tests/arch/arm.sh FOLDER [GOOGLETEST OPTION]...
#
# Debian's arm64 libraries are only unpacked, in FOLDER, so the host gains no second architecture.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../../launch/setup.sh"

work=$(realpath -m "${1:?name a folder to build in}")
sysroot=$work/packages
libraries=$sysroot/usr/lib/aarch64-linux-gnu

unpack_packages() {
  local deb draft=$sysroot.partial
  local apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Dir::State::Lists="$draft/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$draft"
    -o APT::Sandbox::User="$(id -un)")
  say "unpacking Debian's arm64 libraries in $sysroot"
  rm -rf "$draft"
  mkdir -p "$draft/lists/partial"
  "${apt[@]}" update
  (cd "$draft" && "${apt[@]}" download libboost1.81-dev libcli11-dev libgfortran5 libgmock-dev \
    libgtest-dev libhwy-dev libhwy1 libmpich-dev libmpich12 libopenblas0-pthread libucx-dev \
    libucx0 zlib1g zlib1g-dev)
  for deb in "$draft"/*.deb; do dpkg-deb --extract "$deb" "$draft"; done
  rm -rf "$draft"/{*.deb,*.bin,lists}
  mv "$draft" "$sysroot"
}

need g++-aarch64-linux-gnu has_program aarch64-linux-gnu-g++
need qemu-user has_program qemu-aarch64
need cmake has_program cmake
need ninja-build has_program ninja
need ccache has_program ccache
need python3 has_program python3
install_missing
[[ -d $sysroot ]] || unpack_packages

cmake -S "$root" -B "$work/build" -G Ninja --log-level=WARNING \
  --toolchain "$root/tests/arch/aarch64.cmake" -DCMAKE_FIND_ROOT_PATH="$sysroot" \
  -DCMAKE_BUILD_TYPE=Emulated -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DSTRIDEMESH_CUDA=OFF \
  -DSTRIDEMESH_WERROR=ON >&2
build "$work/build" --target kernel_tests
qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu -E LD_LIBRARY_PATH="$libraries" \
  "$work/build/bin/kernel_tests" --gtest_brief=1 --gtest_filter='-*/cuda:*/custom' "${@:2}"
build "$work/build" --target stridemesh
