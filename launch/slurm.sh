#!/usr/bin/env bash
# Submit a jaxemb command to Slurm, with one process on each node.
#
#   launch/slurm.sh [--dry-run] NODES GPUS_PER_NODE COMMAND [ARGUMENT...]
#   launch/slurm.sh 4 8 pretrain bert-large --workdir /shared/large data.train=/shared/corpus
#
# With 0 GPUs it uses the CPUs. Choose a partition, an account or a time limit with sbatch's own
# variables, such as SBATCH_PARTITION. JAXEMB_LEAD_TIME seconds before its limit (300) the job
# saves and requeues itself, at most JAXEMB_MAX_REQUEUES times (100).
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -ge 3 && $1 =~ ^[1-9][0-9]*$ && $2 =~ ^(0|[1-9][0-9]*)$ ]] || usage
nodes=$1 gpus=$2 lead=${JAXEMB_LEAD_TIME:-300} requeues=${JAXEMB_MAX_REQUEUES:-100}
shift 2
[[ $lead =~ ^[1-9][0-9]{0,4}$ && $lead -le 65535 ]] ||
  fail "JAXEMB_LEAD_TIME must be a number of seconds from 1 to 65535."
[[ $requeues =~ ^[0-9]+$ ]] || fail "JAXEMB_MAX_REQUEUES must be a whole number."

platforms=cpu
resources=("--nodes=$nodes" --ntasks-per-node=1 --exclusive)
# A whole node does not come with all its memory. A flag would override the user's own variable.
[[ ${SBATCH_MEM_PER_NODE-}${SBATCH_MEM_PER_CPU-}${SBATCH_MEM_PER_GPU-} ]] || resources+=(--mem=0)
if [[ $gpus != 0 ]]; then
  platforms=cuda,cpu
  resources+=("--gpus-per-node=$gpus")
fi

launch sbatch --job-name=jaxemb "${resources[@]}" --requeue --open-mode=append \
  "--signal=B:USR1@$lead" "--wrap=$(remote_call slurm/job.sh job "$platforms" "$requeues" "$@")"
