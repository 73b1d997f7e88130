#!/usr/bin/env bash
# Runs all that needs a GPU, and ends within 10 minutes. One GPU is enough. See docs/gpu.md.
#
#   tests/gpu.sh [OPTION]... [job] [bench] [tiles] [tests] [verify] [python] [sanitize]   default: all
#   tests/gpu.sh build     builds it all, and runs nothing
#   tests/gpu.sh pack      on a machine with a network: puts what a bare host lacks in build-deps/
#
#   --emulated      needs no GPU: runs on the emulated runtime, without bench and sanitize
#   --logs FOLDER   where the logs and results.txt go, even if the run fails or is stopped
#   --input FILE    the .npy file for the step job, with at least two dims
#   --no-build      uses the programs that are there
#
# Only `pack` installs anything. STRIDEMESH_GPU_SECONDS sets another limit, STRIDEMESH_BUILD_DIR
# another folder and PYTHON another interpreter.
set -euo pipefail
# shellcheck source=launch/setup.sh
source "$(dirname "$0")/../launch/setup.sh"

deps=$root/build-deps
some_passed='PASSED....[1-9]|[1-9][0-9]*.passed'
emulated=false builds=true logs="" input=() steps=() running=""

refuse() {
  say "$*"
  exit 2
}

note() {
  say "$*"
  echo "$*" >>"$logs/results.txt"
}

# check NAME COMMAND...: goes on after a failure or a hang, since time on a GPU is scarce. A test
# that skips for want of a GPU fails, and so does output that lacks one of the patterns in $expect.
check() {
  local log=$logs/$1.log start=$SECONDS limit=$((deadline - SECONDS)) status=0 fault="" pattern patterns
  ((limit < ${longest:-$longest_check})) || limit=${longest:-$longest_check}
  if ((limit <= 0)); then
    note "FAILED $1: no time was left"
    return
  fi
  running=$1
  # In the background, so that a signal is heard at once.
  timeout --kill-after=5 "$limit" "${@:2}" >"$log" 2>&1 </dev/null &
  wait $! || status=$?
  running=""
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
  if [[ -z $fault ]]; then
    note "ok     $1 ($((SECONDS - start)) s)"
  else
    tail -n 30 "$log" >&2
    note "FAILED $1: $fault; see $log"
  fi
}

check_gtest() { expect=$some_passed check "$@" --gtest_brief=1 --gtest_color=no; }

show_log() { [[ ! -f $logs/$1.log ]] || cat "$logs/$1.log"; }

stop() {
  note "FAILED ${running:-the run}: it was stopped"
  jobs -p | xargs --no-run-if-empty kill
  exit 1
}

pack() {
  need_build_tools
  need_test_tools
  need python3-pip "$python" -m pip --version
  install_missing
  rm -rf "$deps"
  mkdir -p "$deps"
  (cd /usr && cp -RL --parents include/{hwy,CLI,gtest,gmock} lib/*/libhwy*.so* lib/*/libg{test,mock}*.a \
    lib/*/cmake/{hwy,GTest} share/cmake/CLI11 "$deps")
  PIP_ROOT_USER_ACTION=ignore "$python" -m pip install --quiet --disable-pip-version-check \
    --no-deps --target "$deps/python" --constraint "$root/tests/requirements.txt" \
    apache-tvm-ffi nanobind >&2
  mv "$deps/python/tvm_ffi/include/dlpack" "$deps/include"
  rm -r "$deps"/python/*tvm_ffi*
  say "copy this tree to the GPU host, with $deps"
}

# make_targets NAME TARGET...: each step builds only what it runs, so the first results come early.
make_targets() {
  $builds || return 0
  longest=$deadline check "build-$1" cmake --build "$folder" --parallel "$(nproc)" --target "${@:2}" \
    "${always_built[@]}"
  [[ $(tail -n 1 "$logs/results.txt") == ok* ]]
}

# each_transport NAME PATTERN SUBCOMMAND [ARGUMENT]...: it must verify on the GPU, over the transport
# asked for.
each_transport() {
  local comm ranks cases=()
  for comm in nccl mpi; do
    for ranks in 2 4; do
      if [[ $3 == verify ]]; then
        cases=(--seed "${ranks}000" --cases "$([[ $comm == nccl ]] && echo 6 || echo 30)")
      fi
      expect="\"verified\":true \"device\":\"cuda\" \"comm\":\"$comm\" $2" check "$1-$comm-$ranks" \
        "$bin/stridemesh" "${@:3}" -n "$ranks" --device cuda --comm "$comm" --json "${cases[@]}"
    done
  done
}

step_job() {
  make_targets job stridemesh_command || return 0
  each_transport run '"bytes_moved":[1-9]' run
  each_transport view '' run "${input[@]}" --view "[::-1, 3::2].T"
  CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0} expect='"verified":true' check run-one-gpu \
    "$bin/stridemesh" run -n 2 --device cuda --comm nccl --json
}

step_verify() {
  make_targets verify stridemesh_command || return 0
  each_transport verify '"tensors":[1-9]' verify
}

step_bench() {
  local targets=(bench)
  # The sweep is one long compilation, which is free while other cores build the benchmark.
  [[ " ${steps[*]} " != *" tiles "* ]] || targets+=(tile_sweep)
  make_targets bench "${targets[@]}" || return 0
  local bench=(env PYTHON="$python" STRIDEMESH_BUILD_DIR="$folder" "$root/bench/run.sh" --device cuda)
  # torch.compile takes seconds for each case, so it joins only the named copies, where it is the best
  # peer. The other groups run first and apart, so that a fault of PyTorch's compiler cannot lose them.
  check bench "${bench[@]}" --no-compile --only={write,random,pack,indexing}
  show_log bench
  expect=torch.compile check bench-copies "${bench[@]}" --compile --only=read
  show_log bench-copies
}

step_tiles() {
  local sweep=(tile_sweep)
  if $emulated; then sweep=(emulated_tile_sweep --quick); fi
  make_targets tiles "${sweep[0]}" || return 0
  expect=kTileSizes check tiles "$bin/${sweep[0]}" "${sweep[@]:1}"
  show_log tiles
}

step_tests() {
  local launch=("$bin/stridemesh" launch -n) ranks targets=(stridemesh_command {local,dist,gpu_job}_tests)
  # Ranks that share a GPU take turns on it, so there NCCL gets only the tests that are about it.
  local nccl_tests='DeviceBuffers.*:RandomMoves.Bring*:RandomReductions.Reduce*:Partial.IsRight*:ReshardAsync.Keeps*:Transfer.*'
  local large=(env STRIDEMESH_SLOW_TESTS=1) all='*'
  # The emulator would take minutes over LargeMoves.
  if $emulated; then targets+=(emulator_tests) large=() all='-LargeMoves.*'; fi
  make_targets tests "${targets[@]}" || return 0

  if $emulated; then check_gtest emulator "$bin/emulator_tests"; fi
  check_gtest kernels "${large[@]}" "$bin/local_tests" --gtest_filter='*/cuda'
  check_gtest ipc-and-graphs "${launch[@]}" 3 "$bin/gpu_job_tests" --gtest_filter='TransferJob.*'
  check_gtest nccl-job "${launch[@]}" 3 "$bin/gpu_job_tests" --gtest_filter='NcclJob.*'
  check_gtest nccl-job-one-thread "${launch[@]}" 2 "$bin/gpu_job_tests" --one-thread
  for ranks in 2 3 4; do
    check_gtest "nccl-$ranks" "${launch[@]}" "$ranks" "$bin/dist_tests" --comm=nccl \
      --gtest_filter="$($emulated && ((ranks == 4)) && echo "$all" || echo "$nccl_tests")"
  done
  check_gtest threads "${large[@]}" "$bin/dist_tests" --device=cuda --gtest_filter="$all"
  check_gtest mpi-2 "${launch[@]}" 2 "$bin/dist_tests" --comm=mpi --device=cuda --gtest_filter="$all"
}

step_python() {
  # PyTorch's own CUDA cannot run on the emulator, so tests/gpu stands in for it there.
  local tests=("$root/tests/python" -k 'cuda or gpu or nccl or stream or llama')
  if $emulated; then
    tests=("$root"/tests/{gpu/python_test.py,python/test_torch_{layers,llama}.py} -k 'cuda or not torch_layers')
  fi
  make_targets python stridemesh_command stridemesh_python llama || return 0
  expect=$some_passed check python env PYTHONPATH="$folder/python:${PYTHONPATH:-}" \
    STRIDEMESH_BUILD_DIR="$folder" STRIDEMESH_COMMAND="$bin/stridemesh" \
    "$python" -B -m pytest --quiet -rs -p no:cacheprovider "${tests[@]}"
}

step_sanitize() {
  local sanitizer=(compute-sanitizer --error-exitcode 1 --report-api-errors no)
  make_targets sanitize local_tests || return 0
  check_gtest memcheck "${sanitizer[@]}" --tool memcheck "$bin/local_tests" \
    --gtest_filter='Cuda*/cuda:IndexKernels.*/cuda:UnfoldGradient.*/cuda'
  # It watches shared memory, and slowly, so it gets only the kernels that use it.
  check_gtest racecheck "${sanitizer[@]}" --tool racecheck "$bin/local_tests" \
    --gtest_filter='*Tiles*/cuda:*Planes/cuda:Cuda*Checksum*/cuda:Cuda*Reduce*/cuda:Index*Mask*/cuda'
}

while (($# > 0)); do
  case $1 in
    --emulated) emulated=true ;;
    --no-build) builds=false ;;
    --logs | --input)
      (($# > 1)) || refuse "$1 needs a path"
      if [[ $1 == --logs ]]; then logs=$2; else input=(--input "$2"); fi
      shift
      ;;
    -h | --help) exec sed -n '2,14s/^# \?//p' "$0" ;;
    pack | build) steps+=("$1") ;;
    *)
      declare -F "step_$1" >/dev/null || refuse "unknown step or option '$1'; see --help"
      steps+=("$1")
      ;;
  esac
  shift
done

if $emulated; then
  folder=${STRIDEMESH_BUILD_DIR:-$root/build}
  always_built=(stridemesh_emulated) options=() longest_check=900
  : "${logs:=$folder/emulated/logs}"
  LD_LIBRARY_PATH=$(realpath -m "$folder/emulated")${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
  export LD_LIBRARY_PATH
  deadline=${STRIDEMESH_GPU_SECONDS:-3600}
  if [[ -x $venv/bin/python ]]; then : "${PYTHON:=$venv/bin/python}"; fi
  ((${#steps[@]} > 0)) || steps=(job tiles tests verify python)
  [[ ! " ${steps[*]} " =~ \ (bench|sanitize)\  ]] || refuse "${BASH_REMATCH[1]} needs a real GPU"
else
  folder=${STRIDEMESH_BUILD_DIR:-$root/build/gpu}
  always_built=() options=(-DSTRIDEMESH_BUILD_BENCH=ON) longest_check=180
  deadline=${STRIDEMESH_GPU_SECONDS:-580}
  ((${#steps[@]} > 0)) || steps=(job bench tiles tests verify python sanitize)
  if has_gpu; then
    options+=(-DCMAKE_CUDA_ARCHITECTURES=native)
  elif [[ ! ${steps[*]} =~ ^(pack|build| )+$ ]]; then
    say "nvidia-smi finds no GPU; --emulated runs without one"
    exit 1
  fi
fi
[[ $deadline =~ ^[1-9][0-9]*$ ]] || refuse "STRIDEMESH_GPU_SECONDS must be a whole number of seconds, not '$deadline'"
python=$(command -v "${PYTHON:-python3}") || refuse "cannot find ${PYTHON:-python3}"
if [[ " ${steps[*]} " == *" pack "* ]]; then pack; fi
[[ ${steps[*]} != pack ]] || exit 0

if [[ -d $deps ]] && ! $emulated; then
  export CMAKE_PREFIX_PATH=$deps${CMAKE_PREFIX_PATH:+:$CMAKE_PREFIX_PATH}
  export PYTHONPATH=$deps/python${PYTHONPATH:+:$PYTHONPATH}
fi
# All ranks are on this machine, which may have no network but loopback.
export NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 OMPI_MCA_btl=self,vader OMPI_MCA_oob_tcp_if_include=lo
export STRIDEMESH_TIMEOUT=${STRIDEMESH_TIMEOUT:-60}

bin=$folder/bin
: "${logs:=$folder/logs}"
mkdir -p "$logs"
: >"$logs/results.txt"
trap stop INT TERM HUP
if $builds && ! configure "$folder" -DCMAKE_BUILD_TYPE=Release -DSTRIDEMESH_CUDA=ON "${options[@]}" \
  -DSTRIDEMESH_BUILD_TESTS=ON -DSTRIDEMESH_BUILD_PYTHON=ON -DPython_EXECUTABLE="$python" \
  2>"$logs/configure.log"; then
  tail -n 30 "$logs/configure.log" >&2
  note "FAILED configure; see $logs/configure.log"
  exit 1
fi
for step in "${steps[@]}"; do
  case $step in
    pack) ;;
    build) make_targets all all || exit 1 ;;
    *) "step_$step" ;;
  esac
done

if grep ^FAILED "$logs/results.txt" >&2; then exit 1; fi
note "all passed in $SECONDS s"
