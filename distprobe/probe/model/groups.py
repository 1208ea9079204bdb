"""The ways of naming a group of ranks, resolved for this rank.

`attach` can be handed a process group. A command line is the same text on every rank, so there a
group is a size, a list of all such groups, or the name of a function that returns this rank's.
"""

import pkgutil
import re
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from distprobe.format.errors import ConfigError
from distprobe.format.ranges import parse_ranges
from distprobe.probe.launch import Launch

Group = tuple[int, ...]
_DOTTED_NAME = re.compile(r"[A-Za-z_]\w*([.:][A-Za-z_]\w*)+")


def ranks_of(group: Any) -> Group:
    """The ranks of a process group or a device mesh."""
    if hasattr(group, "mesh"):
        return tuple(group.mesh.flatten().tolist())
    return tuple(dist.get_process_group_ranks(dist.group.WORLD if group is None else group))


def _looked_up(value: Any, key: str) -> Any:
    """For a dotted name, what that function returns or that variable holds. Else `value`."""
    if not (isinstance(value, str) and _DOTTED_NAME.fullmatch(value)):
        return value
    try:
        found = pkgutil.resolve_name(value)
        found = found() if callable(found) else found
    except Exception as error:
        raise ConfigError(f"{key}={value} failed: {type(error).__name__}: {error}") from None
    if found is None:
        raise ConfigError(f"{key}={value} is None when the model is first called")
    return found


def _is_ranks(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(type(rank) is int for rank in value)


def _of_size(size: Any, stride: int, key: str, launch: Launch) -> Group:
    """The group of `size` ranks, `stride` apart, that holds this rank."""
    if type(size) is not int or size < 1 or launch.world_size % (size * stride):
        times = f" times tp_group's {stride}" if stride > 1 else ""
        raise ConfigError(
            f"{key} has size {size!r}; that{times} must divide the world size, {launch.world_size}"
        )
    first = launch.rank - launch.rank // stride % size * stride
    return tuple(range(first, first + size * stride, stride))


def parse_group(value: Any, key: str, launch: Launch, stride: int = 1) -> Group | None:
    """This rank's group. One that is given by its size takes every `stride`-th rank."""
    if value is None:
        return None
    value = _looked_up(value, key)
    if hasattr(value, "mesh") or isinstance(value, dist.ProcessGroup):
        ranks = ranks_of(value)
    elif isinstance(value, Mapping) and list(value) == ["size"]:
        ranks = _of_size(value["size"], stride, key, launch)
    elif _is_ranks(value):
        ranks = tuple(value)
    elif isinstance(value, list | tuple) and all(map(_is_ranks, value)):
        own = [group for group in value if launch.rank in group]
        if len(own) != 1:
            raise ConfigError(f"{key} is {value}; exactly one group must hold rank {launch.rank}")
        ranks = tuple(own[0])
    else:
        named = parse_ranges(value, key)
        ranks = tuple(rank for rank in range(launch.world_size) if rank in named)
    if launch.rank not in ranks or not set(ranks) <= set(range(launch.world_size)):
        raise ConfigError(
            f"{key} is {list(ranks)}; it must hold this rank, {launch.rank}, and only ranks "
            f"below the world size, {launch.world_size}"
        )
    return ranks


def parse_first_rank(value: Any, launch: Launch) -> int | None:
    """The lowest rank of this rank's pipeline stage. A list holds that of every stage."""
    first = _looked_up(value, "first_rank")
    if _is_ranks(first):
        first = max((rank for rank in first if rank <= launch.rank), default=first)
    if first is not None and first not in range(launch.rank + 1):
        raise ConfigError(
            f"first_rank is {first!r} on rank {launch.rank}; it is the lowest rank of this "
            "rank's pipeline stage"
        )
    return first
