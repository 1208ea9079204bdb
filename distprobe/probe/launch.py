"""Who this process is in its job, from torch.distributed, torchrun or Slurm."""

import os
from dataclasses import dataclass

import torch.distributed as dist
from torch.utils.data import get_worker_info

_inherited_group = False


@dataclass(frozen=True)
class Launch:
    """A process's rank, and the size of its job."""

    rank: int
    world_size: int
    # Whether all ranks are on one host. None if the launcher does not say.
    one_node: bool | None


def in_process_group() -> bool:
    """Whether torch.distributed has a default process group."""
    return dist.is_available() and dist.is_initialized()


def _after_fork() -> None:
    global _inherited_group
    _inherited_group = in_process_group()


os.register_at_fork(after_in_child=_after_fork)


def in_own_process_group() -> bool:
    """Whether this very process has joined a group, and has not merely been forked from a rank."""
    return in_process_group() and not _inherited_group


def is_loader_worker() -> bool:
    """Whether this process is a DataLoader's worker."""
    return get_worker_info() is not None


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
