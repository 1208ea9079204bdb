"""The job's process group and device: NCCL on GPUs and gloo on CPUs, under torchrun or alone."""

import os
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from distprobe.format.errors import ConfigError, DistprobeError, InputError
from distprobe.format.wording import count

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device

    def say(self, line: str) -> None:
        """Print on the first rank only."""
        if self.rank == 0:
            print(line, flush=True)

    def on_first_rank(self, work: Callable[[], _Result]) -> _Result:
        """Run `work` on rank 0, and broadcast its result, or raise its error, on every rank."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = work()
            except (DistprobeError, OSError) as error:
                outcome[0] = error if isinstance(error, DistprobeError) else InputError(str(error))
        dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], DistprobeError):
            raise outcome[0]
        return outcome[0]

    def gather(self, value: _Result) -> list[_Result]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def choose_device(wanted: str, local_ranks: int | None = None) -> torch.device:
    """This rank's device, for `device=auto`, `cpu` or `cuda`. Each rank needs its own GPU."""
    gpus = 0 if wanted == "cpu" else torch.cuda.device_count()
    if not gpus:
        if wanted == "cuda":
            raise ConfigError("device=cuda, but torch sees no GPU; use device=cpu")
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    ranks = local_ranks or int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    if ranks <= gpus:
        return torch.device("cuda", local_rank)
    shortage = f"this node runs {ranks} ranks and has {count(gpus, 'GPU')}"
    if wanted == "cuda":
        raise ConfigError(f"{shortage}; use --nproc_per_node={gpus}, or device=cpu")
    if local_rank == 0:
        remedy = f"use --nproc_per_node={gpus} for the GPUs"
        print(f"distprobe: {shortage}, so all run on the CPU; {remedy}", file=sys.stderr)
    return torch.device("cpu")


def _start_group(device: torch.device) -> None:
    options: dict[str, Any] = {"backend": "gloo"}
    if device.type == "cuda":
        torch.cuda.set_device(device)
        options = {"backend": "nccl", "device_id": device}
    if world_size() == 1:
        dist.init_process_group(store=dist.HashStore(), rank=0, world_size=1, **options)
        return
    store, rank, size = next(dist.rendezvous("env://"))
    # After an elastic restart the store still holds the dead ranks' addresses, so each start takes
    # a new prefix. Restart counts agree only within one node.
    one_node = os.environ.get("LOCAL_WORLD_SIZE") == str(size)
    key = f"distprobe/group/{os.environ.get('TORCHELASTIC_RESTART_COUNT') if one_node else ''}"
    if rank == 0:
        store.set(key, uuid.uuid4().hex)
    fresh = dist.PrefixStore(store.get(key).decode(), store)
    dist.init_process_group(store=fresh, rank=rank, world_size=size, **options)
    dist.barrier()
    if rank == 0:
        store.delete_key(key)


@contextmanager
def joined_world(device: torch.device) -> Iterator[World]:
    """Join the job's process group, starting it unless the caller has."""
    owned = not dist.is_initialized()
    if owned:
        _start_group(device)
    world, finished = World(dist.get_rank(), dist.get_world_size(), device), False
    try:
        yield world
        finished = True
    finally:
        # After a failure the other ranks may be in a collective, which NCCL would wait for.
        if owned and (finished or device.type == "cpu"):
            dist.destroy_process_group()
