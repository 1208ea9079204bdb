#!/usr/bin/env bash
# Submits a capture, and the merge that follows it however it ends. Leading --options go to the
# capture's sbatch, written with `=`. The rest are the capture command's arguments.
# Each rank gets 4 CPUs and 32 GB, unless the options say otherwise.
#
#   ./submit.sh --nodes=2 --gpus-per-node=8 --time=4:00:00 +probe=health -- train.py --lr 3e-4
set -euo pipefail

here=$(dirname -- "$(readlink -f -- "$0")")
options=() billing=() ranks=1 cpus_each=4 gb_each=32
while [[ ${1:-} == --?* && $1 != --config* ]]; do
    options+=("$1")
    case $1 in
        --account=* | --partition=* | --qos=* | --chdir=*) billing+=("$1") ;;
        --gpus-per-node=* | --gpus-per-task=* | --gres=gpu:*) ranks=${1##*[=:]} ;;
        --cpus-per-task=* | --cpus-per-gpu=*) cpus_each= ;;
        --mem=* | --mem-per-cpu=* | --mem-per-gpu=*) gb_each= ;;
    esac
    shift
done

ranks=${NPROC_PER_NODE:-$ranks}
[[ $ranks =~ ^[1-9][0-9]*$ ]] || ranks=1
options+=(${cpus_each:+"--cpus-per-task=$((cpus_each * ranks))"})
options+=(${gb_each:+"--mem=$((gb_each * ranks))G"})

# The options replace the script's own lines, beside which sbatch would refuse --mem-per-cpu.
script=$(grep -v -e '^#SBATCH --cpus-per-task=' -e '^#SBATCH --mem=' "$here/capture.sbatch")
capture=$(sbatch --parsable "${options[@]}" <(printf '%s\n' "$script") "$@")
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
