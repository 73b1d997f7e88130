#!/usr/bin/env bash
# Runs all that needs a GPU: the CUDA tests, the main job over NCCL and MPI, and the copy benchmark.
# It installs nothing and needs no network. One GPU is enough. See docs/gpu.md.
#
#   tests/gpu.sh [build] [tests] [job] [bench] [sanitize]      default: all but sanitize
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../launch/setup.sh"

folder=$root/build/gpu
bin=$folder/bin
failed=()

# check COMMAND...: goes on after a failure, since time on a GPU is scarce.
check() {
  say "${*#"$bin"/}"
  "$@" || failed+=("${*#"$bin"/}")
}

# main_job RANKS COMM
main_job() {
  local report
  report=$("$bin/stridemesh" run -n "$1" --device cuda --comm "$2" --json) || return
  echo "$report"
  [[ $report == *'"verified":true'* && $report == *'"device":"cuda"'* &&
    $report == *"\"comm\":\"$2\""* && $report =~ \"bytes_moved\":[1-9] ]]
}

step_build() {
  configure "$folder" -DSTRIDEMESH_CUDA=ON -DSTRIDEMESH_BUILD_TESTS=ON -DSTRIDEMESH_BUILD_BENCH=ON
  build "$folder" --target stridemesh_command local_tests dist_tests copy_bench index_bench
}

step_tests() {
  check "$bin/local_tests" --gtest_brief=1 --gtest_filter='*cuda*'
  check "$bin/dist_tests" --gtest_brief=1 --device=cuda
  check "$bin/stridemesh" launch -n 2 "$bin/dist_tests" --comm=mpi --device=cuda
  # Ranks that share a GPU take turns on it, so NCCL gets only the tests that are about it.
  for ranks in 2 3 4; do
    check "$bin/stridemesh" launch -n $ranks "$bin/dist_tests" --comm=nccl \
      --gtest_filter='DeviceBuffers.*:RandomMoves.Bring*:RandomReductions.Reduce*:Partial.IsRight*:ReshardAsync.Keeps*'
  done
}

step_job() {
  for comm in nccl mpi; do
    for ranks in 2 4; do check main_job $ranks $comm; done
  done
}

step_bench() {
  check "$bin/copy_bench" --device cuda
  check "$bin/index_bench" --device cuda
}

step_sanitize() {
  for tool in memcheck racecheck; do
    check compute-sanitizer --tool $tool --error-exitcode 1 --report-api-errors no \
      "$bin/local_tests" --gtest_brief=1 --gtest_filter='CudaKernels.*/cuda:IndexKernels.*/cuda'
  done
}

(($# > 0)) || set -- build tests job bench
for step in "$@"; do
  if ! declare -F "step_$step" >/dev/null; then
    say "unknown step '$step'; use build, tests, job, bench or sanitize"
    exit 2
  fi
  if [[ $step != build ]] && ! has_gpu; then
    say "nvidia-smi finds no GPU, so only 'tests/gpu.sh build' can run here"
    exit 1
  fi
done

# All ranks are on this machine, which may have no network but loopback.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export STRIDEMESH_TIMEOUT=${STRIDEMESH_TIMEOUT:-60}
for step in "$@"; do "step_$step"; done

for command in "${failed[@]}"; do say "FAILED: $command"; done
((${#failed[@]} == 0))
