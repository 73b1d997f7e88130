#!/usr/bin/env bash
# Runs all that needs a GPU, and ends within 10 minutes. One GPU is enough. See docs/gpu.md.
#
#   tests/gpu.sh [build] [sanitize] [tests] [verify] [job] [python] [bench]      default: all
#   tests/gpu.sh pack      on a machine with a network: puts what a bare host lacks in build-deps/
#
# Only `pack` installs anything. STRIDEMESH_GPU_SECONDS sets another limit, STRIDEMESH_BUILD_DIR
# another folder and PYTHON another interpreter.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../launch/setup.sh"

folder=${STRIDEMESH_BUILD_DIR:-$root/build/gpu}
deps=$root/build-deps
bin=$folder/bin
logs=$folder/logs
python=$(command -v "${PYTHON:-python3}" || true)
deadline=${STRIDEMESH_GPU_SECONDS:-580}
longest_check=180
some_passed='PASSED....[1-9]|[1-9][0-9]*.passed'

# check NAME COMMAND...: goes on after a failure or a hang, since time on a GPU is scarce. A test
# that skips for want of a GPU fails, and so does output that lacks one of the patterns in $expect.
check() {
  local log=$logs/$1.log start=$SECONDS limit=$((deadline - SECONDS)) status=0 fault="" pattern patterns
  ((limit < longest_check)) || limit=$longest_check
  if ((limit <= 0)); then
    echo "$1: no time was left" >>"$logs/failed"
    return
  fi
  timeout --kill-after=5 "$limit" "${@:2}" >"$log" 2>&1 </dev/null || status=$?
  if ((status == 124)); then
    fault="it took more than $limit s"
  elif ((status != 0)); then
    fault="it ended with status $status"
  elif grep -q 'no GPU' "$log"; then
    fault="it found no GPU"
  else
    read -ra patterns <<<"${expect:-}"
    for pattern in "${patterns[@]}"; do
      grep -Eq "$pattern" "$log" || fault="its output lacks $pattern"
    done
  fi
  say "$1: ${fault:-ok} ($((SECONDS - start)) s)"
  [[ -n $fault ]] || return 0
  tail -n 30 "$log" >&2
  echo "$1: $fault; see $log" >>"$logs/failed"
}

check_gtest() { expect=$some_passed check "$@" --gtest_brief=1; }

step_pack() {
  need_build_tools
  need python3-pip "$python" -m pip --version
  install_missing
  rm -rf "$deps"
  mkdir -p "$deps"
  (cd /usr && cp -RL --parents include/hwy lib/*/libhwy*.so* lib/*/cmake/hwy include/CLI \
    share/cmake/CLI11 "$deps")
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check \
    --no-deps --target "$deps/python" --constraint "$root/tests/requirements.txt" \
    apache-tvm-ffi nanobind >&2
  mv "$deps/python/tvm_ffi/include/dlpack" "$deps/include"
  rm -r "$deps"/python/*tvm_ffi*
  say "copy this tree to the GPU host, with $deps"
}

step_build() {
  configure "$folder" -DCMAKE_BUILD_TYPE=Release -DSTRIDEMESH_CUDA=ON -DSTRIDEMESH_BUILD_TESTS=ON \
    -DSTRIDEMESH_BUILD_BENCH=ON -DSTRIDEMESH_BUILD_PYTHON=ON -DPython_EXECUTABLE="$python"
  build "$folder" --target local_tests dist_tests bench
  say "build: ok ($SECONDS s)"
}

step_sanitize() {
  local sanitizer=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
  check_gtest memcheck "${sanitizer[@]}" --tool memcheck "$bin/local_tests" \
    --gtest_filter='Cuda*/cuda:IndexKernels.*/cuda'
  # It watches shared memory, and slowly, so it gets only the kernels that use it.
  check_gtest racecheck "${sanitizer[@]}" --tool racecheck "$bin/local_tests" \
    --gtest_filter='*Tiles*/cuda:*Planes/cuda:Cuda*Checksum*/cuda:Cuda*Reduce*/cuda:Index*Mask*/cuda'
}

step_tests() {
  local launch=("$bin/stridemesh" launch -n) ranks
  check_gtest kernels "$bin/local_tests" --gtest_filter='*/cuda'
  STRIDEMESH_SLOW_TESTS=1 check_gtest threads "$bin/dist_tests" --device=cuda
  check_gtest mpi-2 "${launch[@]}" 2 "$bin/dist_tests" --comm=mpi --device=cuda
  # Ranks that share a GPU take turns on it, so NCCL gets only the tests that are about it.
  for ranks in 2 3 4; do
    check_gtest "nccl-$ranks" "${launch[@]}" "$ranks" "$bin/dist_tests" --comm=nccl \
      --gtest_filter='DeviceBuffers.*:RandomMoves.Bring*:RandomReductions.Reduce*:Partial.IsRight*:ReshardAsync.Keeps*'
  done
}

# each_transport PATTERN SUBCOMMAND: it must verify on the GPU, over the transport asked for.
each_transport() {
  local comm ranks cases=()
  for comm in nccl mpi; do
    for ranks in 2 4; do
      if [[ $2 == verify ]]; then
        cases=(--seed "${ranks}000" --cases "$([[ $comm == nccl ]] && echo 30 || echo 150)")
      fi
      expect="\"verified\":true \"device\":\"cuda\" \"comm\":\"$comm\" $1" check "$2-$comm-$ranks" \
        "$bin/stridemesh" "$2" -n "$ranks" --device cuda --comm "$comm" --json "${cases[@]}"
    done
  done
}

step_verify() { each_transport '"tensors":[1-9]' verify; }
step_job() { each_transport '"bytes_moved":[1-9]' run; }

step_python() {
  expect=$some_passed check python env PYTHONPATH="$folder/python:${PYTHONPATH:-}" \
    STRIDEMESH_BUILD_DIR="$folder" STRIDEMESH_COMMAND="$bin/stridemesh" \
    "$python" -B -m pytest --quiet -rs -p no:cacheprovider "$root/tests/python" \
    -k 'cuda or gpu or nccl or stream'
}

step_bench() {
  wait # It needs the GPU to itself.
  check bench env PYTHON="$python" STRIDEMESH_BUILD_DIR="$folder" \
    "$root/bench/run.sh" --device cuda --no-compile
  [[ ! -f $logs/bench.log ]] || cat "$logs/bench.log"
}

(($# > 0)) || set -- build sanitize tests verify job python bench
if [[ ! $deadline =~ ^[1-9][0-9]*$ ]]; then
  say "STRIDEMESH_GPU_SECONDS must be a whole number of seconds, not '$deadline'"
  exit 2
fi
if [[ -z $python ]]; then
  say "cannot find ${PYTHON:-python3}"
  exit 2
fi
for step in "$@"; do
  if ! declare -F "step_$step" >/dev/null; then
    say "unknown step '$step'; use build, sanitize, tests, verify, job, python, bench or pack"
    exit 2
  fi
  if [[ $step != build && $step != pack ]] && ! has_gpu; then
    say "nvidia-smi finds no GPU, so only the steps build and pack can run here"
    exit 1
  fi
done
if [[ " $* " == *" pack "* ]]; then step_pack; fi
[[ $* != pack ]] || exit 0

if [[ -d $deps ]]; then
  export CMAKE_PREFIX_PATH=$deps${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export PYTHONPATH=$deps/python${PYTHONPATH:+:$PYTHONPATH}
fi
# All ranks are on this machine, which may have no network but loopback.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export STRIDEMESH_TIMEOUT=${STRIDEMESH_TIMEOUT:-60}

rm -rf "$logs"
mkdir -p "$logs"
for step in "$@"; do
  case $step in
    pack) ;;
    sanitize) step_sanitize & ;; # It keeps a core busy more than the GPU.
    *) "step_$step" ;;
  esac
done
wait

if [[ -f $logs/failed ]]; then
  sed 's/^/FAILED /' "$logs/failed" >&2
  exit 1
fi
say "all passed in $SECONDS s"
