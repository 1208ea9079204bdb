"""Which ranks hold a model with this one: its pipeline stage, data- and tensor-parallel groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from distprobe.format.errors import ConfigError
from distprobe.format.patterns import Pattern, parse_patterns
from distprobe.probe.launch import Launch
from distprobe.probe.model.groups import Group, parse_first_rank, parse_group, ranks_of
from distprobe.probe.model.layouts import Layout, is_dtensor
from distprobe.probe.model.megatron import parallel_state
from distprobe.probe.torch_private import Fsdp1Parameter, Fsdp2Parameter


@dataclass(frozen=True)
class Declared:
    """What a trainer that shards by hand told `attach`."""

    dp: Group | None = None
    tp: Group | None = None
    # A pattern, the dimension that it splits, and that dimension's full size if it is uneven.
    shard_dims: tuple[tuple[Pattern, int, int | None], ...] = ()
    first_rank: int | None = None


@dataclass(frozen=True)
class Topology:
    first_rank: int
    # The number of ranks that hold this stage, if that is known.
    size: int | None
    dp_rank: int | None
    dp_size: int | None
    tp_rank: int
    tp_size: int
    # Whether this rank certainly holds every name of the model.
    whole_model: bool

    @cached_property
    def local(self) -> Layout:
        return Layout(first_rank=self.first_rank, dp_rank=self.dp_rank, dp_size=self.dp_size)


def parse_declared(dp: Any, tp: Any, shard_dims: Any, first_rank: Any, launch: Launch) -> Declared:
    """Check `attach`'s layout arguments."""
    if shard_dims and (tp is None or not isinstance(shard_dims, Mapping)):
        raise ConfigError("shard_dims maps names to dimensions, and needs tp_group as well")
    dims: list[tuple[Pattern, int, int | None]] = []
    for text, value in (shard_dims or {}).items():
        (pattern,) = parse_patterns([text], "shard_dims")
        match value:
            case int(dim):
                dims.append((pattern, dim, None))
            case (int(dim), int(size)):
                dims.append((pattern, dim, size))
            case _:
                raise ConfigError(f"shard_dims[{text!r}] is {value!r}; give dim or (dim, size)")
    tp_ranks = parse_group(tp, "tp_group", launch)
    dp_ranks = parse_group(dp, "dp_group", launch, stride=len(tp_ranks) if tp_ranks else 1)
    return Declared(dp_ranks, tp_ranks, tuple(dims), parse_first_rank(first_rank, launch))


def _megatron_groups() -> tuple[Group | None, Group | None]:
    if (state := parallel_state()) is None:
        return None, None
    dp = state.get_data_parallel_group(with_context_parallel=True)
    return ranks_of(dp), ranks_of(state.get_tensor_model_parallel_group())


def _fsdp_place(fsdp: Any, rank: int) -> tuple[int, int, int]:
    """This rank's index among an FSDP parameter's data-parallel ranks, their count and lowest."""
    if isinstance(fsdp, Fsdp2Parameter):
        return _place(ranks_of(fsdp.data_parallel_mesh()), rank)
    index, size, lowest = 0, 1, rank
    for group in reversed(fsdp.groups()):
        if group is not None:
            inner, count, low = _place(ranks_of(group), rank)
            index, size, lowest = index * count + inner, size * count, lowest - (rank - low)
    return index, size, lowest


def _place(group: Group, rank: int) -> tuple[int, int, int]:
    return group.index(rank), len(group), min(group)


def find_topology(
    parameters: Sequence[Any],
    fsdp: Sequence[Fsdp1Parameter | Fsdp2Parameter],
    ddp: Any,
    stage: Any,
    declared: Declared,
    launch: Launch,
) -> Topology:
    """The topology of a model with these parameters, under this DDP wrapper and pipeline stage."""
    rank, world_size = launch.rank, launch.world_size
    megatron_dp, megatron_tp = _megatron_groups()
    dp_group = declared.dp or megatron_dp or (ddp and ranks_of(ddp.process_group))
    tp_group = declared.tp or megatron_tp

    # Experts may be sharded over fewer ranks than the rest, so the largest group stands.
    units = {id(parameter.unit): parameter for parameter in fsdp}.values()
    places = [_fsdp_place(parameter, rank) for parameter in units]
    places += [_place(dp_group, rank)] if dp_group else []
    dp = max(places, key=lambda place: place[1], default=None)
    dp_rank, dp_size, dp_low = dp or (0, 1, rank)

    tp = _place(tp_group, rank) if tp_group else None
    meshes = {id(p.device_mesh): p.device_mesh for p in parameters if is_dtensor(p)}
    widest = max(map(ranks_of, meshes.values()), key=len, default=())
    if tp is None and rank in widest and (not fsdp or len(widest) > dp_size):
        # Under FSDP the mesh has its data-parallel dimensions first.
        width = len(widest) // dp_size if fsdp else len(widest)
        start = widest.index(rank) // width * width
        tp = _place(widest[start : start + width], rank)
    tp_rank, tp_size, tp_low = tp or (0, 1, rank)

    size: int | None = dp_size * tp_size
    first_rank = max(0, dp_low - (rank - tp_low))
    spans_world = dp_size * tp_size * (stage.group_size if stage else 1) == world_size
    split_by_hand = tp is None and any(getattr(p, "tensor_model_parallel", 0) for p in parameters)
    if not spans_world and (split_by_hand or (dp is None and tp is None)):
        size, first_rank = None, first_rank if stage else 0
    known_dp = size is not None and (dp is not None or spans_world)
    return Topology(
        first_rank=first_rank if declared.first_rank is None else declared.first_rank,
        size=size,
        dp_rank=dp_rank if known_dp else None,
        dp_size=dp_size if known_dp else None,
        tp_rank=tp_rank,
        tp_size=tp_size,
        whole_model=size == world_size,
    )
