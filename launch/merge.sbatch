#!/usr/bin/env bash
# Merges a run, prints its diagnosis and writes its report. It is meant to follow a capture that
# may have failed. If the nodes had no shared disk, give each node's folder.
#
#   sbatch --dependency=afterany:JOB merge.sbatch runs/slurm-JOB
#
# PYTHON is the interpreter that has distprobe (python).
#
#SBATCH --job-name=distprobe-merge
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=8G
set -uo pipefail

run=${1:?give the run folder}
python=${PYTHON:-python}

# Exit status 1 means that something is wrong with the run, which is when the report matters most.
"$python" -m distprobe merge -- "$@"
merged=$?
[ "$merged" -le 1 ] || exit "$merged"
"$python" -m distprobe diagnose -- "$run"
"$python" -m distprobe report -- "$run" || exit
exit "$merged"
