#!/usr/bin/env bash
# Runs distprobe.capture on every node of the job. Its arguments are the capture command's:
#
#   sbatch --nodes=2 --gpus-per-node=8 --cpus-per-task=32 --mem=256G \
#       capture.sbatch +probe=health -- train.py --lr 3e-4
#
# A node has one task, which starts all its ranks. The CPUs and memory below are for one rank.
#
# From the environment:
#   PYTHON           the interpreter that has distprobe (python)
#   NPROC_PER_NODE   ranks on each node (its GPUs, or 1)
#   MASTER_ADDR      where the ranks meet (the first node)
#   MASTER_PORT      (from the job id)
#   MAX_REQUEUES     how often to requeue before the time limit (3)
#
#SBATCH --job-name=distprobe-capture
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=32G
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append
set -euo pipefail

# A requeued job keeps its id, so it adds an attempt to the same run.
run_dir=("run_dir=runs/slurm-$SLURM_JOB_ID")
for argument; do
    case $argument in
        --) break ;;
        run_dir=* | +run_dir=* | ++run_dir=*) run_dir=() ;;
    esac
done

if [ -z "${MASTER_ADDR:-}" ]; then
    mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
    MASTER_ADDR=$(scontrol show node "${nodes[0]}" | sed -n 's/.*NodeAddr=\([^ ]*\).*/\1/p')
fi

ranks=${NPROC_PER_NODE:-${SLURM_GPUS_ON_NODE:-1}}
cpus=${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_ON_NODE:-1}}
if [[ $ranks =~ ^[0-9]+$ ]] && [ "$cpus" -lt $((2 * ranks)) ]; then
    echo "distprobe: $ranks ranks share $cpus CPUs on each node, which will slow them;" \
        "submit with --cpus-per-task=$((4 * ranks)) and a --mem to match" >&2
fi

time_is_up=false
# Signalling srun itself would kill the ranks outright, before they have written their rows.
trap 'time_is_up=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1

# The node's number is only known inside its task.
# shellcheck disable=SC2016
srun --ntasks-per-node=1 --kill-on-bad-exit=0 \
    ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' torchrun \
    "${PYTHON:-python}" -m torch.distributed.run \
    --nnodes="$SLURM_JOB_NUM_NODES" \
    --nproc_per_node="$ranks" \
    --master_addr="$MASTER_ADDR" \
    --master_port="${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}" \
    -m distprobe.capture "${run_dir[@]}" "$@" &
step=$!

status=0
wait "$step" || status=$?
if $time_is_up; then
    # The signal cut the first wait short.
    status=0
    wait "$step" || status=$?
    if [ "$status" -ne 0 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_REQUEUES:-3}" ]; then
        echo "distprobe: the time limit is near, so job $SLURM_JOB_ID goes back in the queue"
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$status"
