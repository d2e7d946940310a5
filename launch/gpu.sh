#!/usr/bin/env bash
# Run a jaxemb command on this machine's NVIDIA GPUs, all from one process.
#
#   launch/gpu.sh [--dry-run] COMMAND [ARGUMENT...]
#   launch/gpu.sh pretrain bert-base --workdir runs/base data.train=corpus/
#
# CUDA_VISIBLE_DEVICES chooses the GPUs. If JAX finds none it fails, rather than use the CPU.
set -euo pipefail
# shellcheck source=launch/common.sh
source "$(dirname "$0")/common.sh"
[[ $# -ge 1 ]] || usage

# JAX refuses to start if the variable is set under both its name and its deprecated one.
fraction=${XLA_CLIENT_MEM_FRACTION:-${XLA_PYTHON_CLIENT_MEM_FRACTION:-0.9}}
launch env -u XLA_PYTHON_CLIENT_MEM_FRACTION JAX_PLATFORMS=cuda,cpu \
  "XLA_CLIENT_MEM_FRACTION=$fraction" jaxemb "$@"
