#!/usr/bin/env bash
# Set everything up, then train the built-in model on 8 ranks and capture its gradients.
# Further arguments go to the capture command.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export OMP_NUM_THREADS="${OMP_NUM_THREADS:-1}"
exec .venv/bin/torchrun --nproc_per_node=8 -m distprobe.capture +probe=grads "$@"
