#!/usr/bin/env bash
# Submit a jaxemb command to Slurm, with one process on each node.
#
#   launch/slurm.sh [--dry-run] NODES GPUS_PER_NODE COMMAND [ARGUMENT...]
#   launch/slurm.sh 4 8 pretrain bert-large --workdir /shared/large data.train=/shared/corpus
#
# Choose a partition, an account or a time limit with sbatch's own variables, such as
# SBATCH_PARTITION. The job is told to save five minutes before its limit.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -ge 3 && $1 =~ ^[1-9][0-9]*$ && $2 =~ ^[1-9][0-9]*$ ]] || usage
nodes=$1 gpus=$2
shift 2

# shellcheck disable=SC2016  # these expand in the job, and in each of its tasks
job='export JAXEMB_COORDINATOR="$(scontrol show hostnames | head -n 1):$((20000 + SLURM_JOB_ID % 10000))"; '
# shellcheck disable=SC2016
task='JAXEMB_NUM_PROCESSES=$SLURM_NTASKS JAXEMB_PROCESS_ID=$SLURM_PROCID JAX_PLATFORMS=cuda,cpu exec "$@"'
job+=$(quoted srun sh -c "$task" sh jaxemb "$@")

launch sbatch --job-name=jaxemb "--nodes=$nodes" --ntasks-per-node=1 "--gpus-per-node=$gpus" \
  --exclusive --requeue --open-mode=append --signal=TERM@300 "--wrap=$job"
