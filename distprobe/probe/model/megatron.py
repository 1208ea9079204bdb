"""How Megatron-Core shares parameters out: its experts, and its distributed optimizer's ranges."""

import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn

from distprobe.probe.model.layouts import FlatRange, Layout, chunk
from distprobe.stats import Region


def parallel_state() -> Any:
    """Megatron's module of process groups, or None unless the job has set them up."""
    state = sys.modules.get("megatron.core.parallel_state")
    return state if state is not None and state.model_parallel_is_initialized() else None


def is_expert(parameter: Any) -> bool:
    """Whether the ranks hold different experts under this parameter's name."""
    return not getattr(parameter, "allreduce", True)


def expert_layout(parameter: Any, base: Layout) -> Layout:
    """The experts that share a name are shards of one tensor, joined along its first dimension."""
    # DeepSpeed marks its experts in the same way, and has groups of its own.
    if (state := parallel_state()) is None or not parameter.ndim:
        return base
    experts = state.get_expert_model_parallel_group()
    splitters = state.get_expert_tensor_parallel_group()
    shape, spans = list(parameter.shape), [chunk(((0, size),), 1, 0) for size in parameter.shape]
    n_pieces, piece = splitters.size(), splitters.rank()
    if n_pieces > 1:
        # Not every kind of expert marks the weights that it splits.
        if not getattr(parameter, "tensor_model_parallel", False):
            return base
        shape[dim := parameter.partition_dim] *= n_pieces
        spans[dim] = chunk(((0, shape[dim]),), n_pieces, piece, parameter.partition_stride)
    spans[0] = tuple((experts.rank() * shape[0] + start, length) for start, length in spans[0])
    shape[0] *= experts.size()
    return replace(
        base.whole(state.get_expert_data_parallel_group().size()),
        global_shape=tuple(shape),
        region=Region(tuple(shape), tuple(spans)),
        shard=experts.rank() * n_pieces + piece,
        n_shards=experts.size() * n_pieces,
    )


def owned_ranges(buffers: Iterable[Any]) -> dict[Any, FlatRange]:
    """The elements of each parameter in these buffers that this rank updates.

    Each bucket of a buffer is cut evenly, across its parameters.
    """
    ranges = {}
    for buffer in buffers:
        ranks = buffer.data_parallel_group
        for parameter, (start, end, index) in buffer.param_index_map.items():
            bucket = buffer.buckets[index]
            size = bucket.grad_data.numel() // ranks.size()
            own = bucket.offset + ranks.rank() * size
            low, high = max(start, own), min(end, own + size)
            first, length = (low - start, high - low) if low < high else (0, 0)
            ranges[parameter] = FlatRange(first, length, ranks.rank(), ranks.size())
    return ranges


def current_ranges(modules: Iterable[nn.Module]) -> dict[int, FlatRange]:
    """By its id, the part of each parameter that is up to date between steps, if not all of it.

    With `overlap_param_gather`, the other ranks' parts arrive only as its module is about to run.
    """
    ranges: dict[Any, FlatRange] = {}
    wrappers: Iterable[Any] = (module for module in modules if "ddp_config" in vars(module))
    for wrapper in wrappers:
        if wrapper.ddp_config.overlap_param_gather and "expert_parallel_buffers" in vars(wrapper):
            ranges |= owned_ranges([*wrapper.buffers, *wrapper.expert_parallel_buffers])
    return {id(parameter): part for parameter, part in ranges.items()}
