#!/usr/bin/env bash
# Start a jaxemb command on every worker of a Cloud TPU VM or pod, and leave it running.
#
#   launch/tpu.sh [--dry-run] TPU ZONE install PIP_SOURCE
#   launch/tpu.sh [--dry-run] TPU ZONE COMMAND [ARGUMENT...]
#   launch/tpu.sh my-pod us-east5-b pretrain bert-large --workdir gs://bucket/run data.train=...
#
# `install` takes what pip can fetch there, such as a git+https URL. Paths are the workers'.
# Each worker logs to ~/jaxemb.log. PYTHON names the workers' Python, 3.11 or later.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -ge 4 ]] || usage
tpu=$1 zone=$2
shift 2

if [[ $1 == install ]]; then
  remote="$(quoted "${PYTHON:-python3}") -m venv jaxemb-env && "
  remote+=$(quoted jaxemb-env/bin/pip install "jaxemb[tpu,gcs] @ $2")
else
  remote="JAXEMB_COORDINATOR=auto nohup $(quoted jaxemb-env/bin/jaxemb "$@")"
  remote+=" >> jaxemb.log 2>&1 < /dev/null &"
fi
launch gcloud compute tpus tpu-vm ssh "$tpu" "--zone=$zone" --worker=all "--command=$remote"
