#!/usr/bin/env bash
# A slow check: starts a Slurm of one node on loopback, runs the command under it in every way, and
# stops it. It needs root, and Debian's slurm-wlm and munge.
#
#   tests/launch/slurm.sh [STRIDEMESH...]    the commands to try; by default build/bin/stridemesh
set -euo pipefail
PATH=$PATH:/usr/sbin
(($# > 0)) || set -- "$(dirname "$0")/../../build/bin/stridemesh"
mapfile -t commands < <(realpath "$@")

fail() {
  echo "slurm.sh: $*" >&2
  exit 1
}

((EUID == 0)) || fail "only root can start Slurm"
for program in munged slurmctld slurmd srun python3 "${commands[@]}"; do
  command -v "$program" >/dev/null || fail "cannot find $program"
done

folder=$(mktemp -d)
daemons=()
stop() {
  if ((${#daemons[@]} > 0)); then
    timeout 20 scancel --user=root 2>/dev/null || true
    kill "${daemons[@]}" 2>/dev/null || true
    wait
  fi
  rm -rf "$folder"
}
trap stop EXIT
cd "$folder"
chmod 755 .
export SLURM_CONF=$folder/slurm.conf

# wait_for COMMAND...
wait_for() {
  for _ in {1..600}; do
    if "$@"; then return; fi
    sleep 0.2
  done
  tail ./*.log >&2
  fail "gave up waiting for: $*"
}

node_is_idle() { [[ $(sinfo --noheader --format=%t 2>/dev/null) == idle ]]; }

start_slurm() {
  local host ports
  host=$(hostname -s)
  read -ra ports < <(python3 -c 'import socket
servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
print(*(server.getsockname()[1] for server in servers))')
  mkdir state spool
  cat >slurm.conf <<END
ClusterName=stridemesh
SlurmctldHost=$host(127.0.0.1)
SlurmctldPort=${ports[0]}
SlurmdPort=${ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket=$folder/munge.socket
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MessageTimeout=60
SlurmdParameters=config_overrides
NodeName=$host NodeAddr=127.0.0.1 CPUs=4
PartitionName=all Nodes=$host Default=YES State=UP
END
  (umask 077 && head -c 128 /dev/urandom >munge.key)
  munged --foreground --key-file="$folder/munge.key" --socket="$folder/munge.socket" \
    --pid-file="$folder/munge.pid" --seed-file="$folder/munge.seed" &>munged.log &
  daemons+=($!)
  wait_for test -S munge.socket
  slurmctld -D &>slurmctld.log &
  daemons+=($!)
  slurmd -D &>slurmd.log &
  daemons+=($!)
  wait_for node_is_idle
}

# expect STATUS COUNT PATTERN COMMAND...: it exits so, and prints the pattern that often.
expect() {
  local status=0 found
  timeout 300 "${@:4}" </dev/null &>output || status=$?
  found=$({ grep -oE "$3" output || true; } | wc -l)
  if ((status != $1 || found != $2)); then
    cat output >&2
    fail "${*:4} gave status $status and '$3' $found times, not $1 and $2"
  fi
  echo "ok  ${*:4}"
}

# batch COMMAND...: the only line of a script that has asked for three tasks.
batch() {
  printf '#!/usr/bin/env bash\nexec %s\n' "${*@Q}" >job.sh
  rm -f job.out
  local status=0
  sbatch --quiet --wait --ntasks=3 --output=job.out job.sh || status=$?
  cat job.out
  return "$status"
}
export -f batch

check() {
  local verify=("$1" verify --device cpu --cases 20 --json) plugin joins=pmix
  local in_batch=(bash -c 'batch "$@"' batch)
  if [[ $(ldd "$1") == *libmpich* ]]; then joins=pmi2; fi
  for plugin in pmix pmi2 none; do
    if [[ $plugin == "$joins" ]]; then
      expect 0 1 '"world_size":3' srun --mpi=$plugin -n 3 "${verify[@]}"
      expect 0 1 '"world_size":3' "${in_batch[@]}" srun --mpi=$plugin "${verify[@]}"
    else
      expect 1 3 "srun started 3 processes[^;]*; use .srun --mpi=$joins" \
        srun --mpi=$plugin -n 3 "${verify[@]}"
    fi
    expect 0 1 '"world_size":1' srun --mpi=$plugin -n 1 "${verify[@]}"
  done
  expect 0 3 '"world_size":1' env STRIDEMESH_ALONE=1 srun --mpi=none -n 3 "${verify[@]}"
  expect 0 1 '"world_size":1' "${in_batch[@]}" "${verify[@]}"
  expect 0 1 '"world_size":3' "${in_batch[@]}" "${verify[@]}" -n 3
}

start_slurm
for command in "${commands[@]}"; do check "$command"; done
