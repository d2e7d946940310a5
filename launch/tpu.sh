#!/usr/bin/env bash
# Run jaxemb on every worker of a Cloud TPU: one VM, a pod slice or several slices.
#
#   launch/tpu.sh [--dry-run] TPU ZONE ACTION
#
#   create TYPE [--spot] [--queued] [--slices=N] [--runtime=VERSION] [GCLOUD_FLAG...]
#   install SOURCE [EXTRA...]        a checkout or wheel on this machine, or a URL as pip takes it
#   COMMAND [ARGUMENT...]            start a jaxemb command, and leave it running
#   supervise COMMAND [ARGUMENT...]  start it, and see it through preemption and maintenance
#   status
#   logs [LINES]
#   stop                             tell the job to save, and wait until it has
#   delete                           stop the job, and delete the TPU
#
#   launch/tpu.sh my-pod us-east5-b pretrain bert-large --workdir gs://bucket/run data.train=...
#
# A command's paths are the workers'. PYTHON names a Python of theirs, or a version to download.
set -euo pipefail
here=$(dirname "$0")
# shellcheck source=launch/common.sh
source "$here/common.sh"
[[ $# -ge 3 && $1 =~ ^[A-Za-z0-9][^/]*$ && $2 =~ ^[a-z0-9-]+$ ]] || usage
tpu=$1 zone=$2 action=$3
shift 3

poll=${JAXEMB_POLL_TIME:-60} patience=${JAXEMB_STOP_TIMEOUT:-600}
[[ $poll =~ ^[0-9.]+$ && $patience =~ ^[0-9]+$ ]] ||
  fail "JAXEMB_POLL_TIME and JAXEMB_STOP_TIMEOUT must be numbers of seconds."
# What `create` and `install` were given, so that `supervise` can repeat them.
record=${XDG_STATE_HOME:-$HOME/.local/state}/jaxemb/tpu/$zone/$tpu

# shellcheck source=launch/tpu/slices.sh
source "$here/tpu/slices.sh"
# shellcheck source=launch/tpu/job.sh
source "$here/tpu/job.sh"
# shellcheck source=launch/tpu/supervise.sh
source "$here/tpu/supervise.sh"

case $action:$# in
  create:0 | supervise:0 | install:0) usage ;;
  create:* | supervise:* | install:* | status:0 | logs:[01] | stop:0 | delete:0) "$action" "$@" ;;
  status:* | logs:* | stop:* | delete:*) usage ;;
  *) start "$action" "$@" ;;
esac
