#!/usr/bin/env bash
# Checks a checkpoint. Its arguments are those of `distprobe verify`, and so is its exit status.
#
#   sbatch --cpus-per-task=8 verify.sbatch checkpoints/step-1000 --manifest step-1000.json
#
# PYTHON is the interpreter that has distprobe (python).
#
#SBATCH --job-name=distprobe-verify
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
set -euo pipefail

exec "${PYTHON:-python}" -m distprobe verify "$@"
