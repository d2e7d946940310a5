#!/usr/bin/env bash
# Run a jaxemb command as several processes on this machine, as if each were a host.
#
#   launch/local.sh [--dry-run] PROCESSES COMMAND [ARGUMENT...]
#   launch/local.sh 2 pretrain bert-tiny --workdir runs/two data.train=corpus.txt
#
# They use the CPU unless JAX_PLATFORMS=cuda is set, which gives each process one GPU.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -ge 2 && $1 =~ ^[1-9][0-9]*$ ]] || usage
count=$1
shift

platform=${JAX_PLATFORMS:-cpu}
port=${JAXEMB_PORT:-$((20000 + $$ % 10000))}
running=()
for ((id = 0; id < count; id++)); do
  settings=("JAX_PLATFORMS=$platform" "JAXEMB_COORDINATOR=127.0.0.1:$port")
  settings+=("JAXEMB_NUM_PROCESSES=$count" "JAXEMB_PROCESS_ID=$id")
  [[ $platform == cpu ]] || settings+=("JAX_LOCAL_DEVICE_IDS=$id")
  if $dry_run; then
    launch env "${settings[@]}" jaxemb "$@"
  else
    launch env "${settings[@]}" jaxemb "$@" &
    running+=($!)
  fi
done
$dry_run && exit

# Pass a stop on, so that the run saves. A signal ends `wait` early, hence the inner loop.
trap 'kill -TERM "${running[@]}" 2>/dev/null || true' TERM HUP INT
status=0
for process in "${running[@]}"; do
  until wait "$process"; do
    status=$?
    kill -0 "$process" 2>/dev/null || break
  done
done
exit "$status"
