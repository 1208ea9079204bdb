"""Who this process is in its job, from torch.distributed, torchrun or Slurm."""

import os
from dataclasses import dataclass

import torch.distributed as dist


@dataclass(frozen=True)
class Launch:
    rank: int
    world_size: int
    # None if the launcher does not say.
    one_node: bool | None


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _number(name: str) -> int | None:
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else None


def current_launch() -> Launch:
    """This process's rank, and the size of its job."""
    if in_process_group():
        rank, size = dist.get_rank(), dist.get_world_size()
    elif world_size := _number("WORLD_SIZE"):
        rank, size = _number("RANK") or 0, world_size
    # Only srun sets this one. A batch script has SLURM_NTASKS too, yet is a single process.
    elif tasks := _number("SLURM_STEP_NUM_TASKS"):
        rank, size = _number("SLURM_PROCID") or 0, tasks
    else:
        rank, size = 0, 1
    local, nodes = _number("LOCAL_WORLD_SIZE"), _number("SLURM_STEP_NUM_NODES")
    one_node = True if size == 1 else local == size if local else nodes == 1 if nodes else None
    return Launch(rank, size, one_node)


def restart_count() -> int:
    """How often Slurm and torchrun say that they have restarted the job."""
    return (_number("SLURM_RESTART_COUNT") or 0) + (_number("TORCHELASTIC_RESTART_COUNT") or 0)


def slurm_facts() -> dict[str, str]:
    """The Slurm job that this is, if any."""
    if "SLURM_JOB_ID" not in os.environ:
        return {}
    return {
        "job_id": os.environ["SLURM_JOB_ID"],
        "nodes": os.environ.get("SLURM_JOB_NODELIST", ""),
        "restart_count": os.environ.get("SLURM_RESTART_COUNT", "0"),
    }
