#!/usr/bin/env bash
# Submits a capture, and the merge that follows it however it ends. Leading --options go to the
# capture's sbatch, written with `=`. The rest are the capture command's arguments.
#
#   ./submit.sh --nodes=2 --gpus-per-node=8 --time=4:00:00 +probe=health -- train.py --lr 3e-4
set -euo pipefail

here=$(dirname -- "$(readlink -f -- "$0")")
options=() billing=()
while [[ ${1:-} == --?* && $1 != --config* ]]; do
    options+=("$1")
    case $1 in
        --account=* | --partition=* | --qos=* | --chdir=*) billing+=("$1") ;;
    esac
    shift
done

capture=$(sbatch --parsable "${options[@]}" "$here/capture.sbatch" "$@")
capture=${capture%%;*}
run=runs/slurm-$capture
for argument; do
    case $argument in
        --) break ;;
        run_dir=* | +run_dir=* | ++run_dir=*) run=${argument#*=} ;;
    esac
done
merge=$(sbatch --parsable "${billing[@]}" "--dependency=afterany:$capture" "$here/merge.sbatch" "$run")
printf 'capture job %s, merge job %s, run %s\n' "$capture" "${merge%%;*}" "$run"
