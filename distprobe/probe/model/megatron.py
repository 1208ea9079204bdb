"""How Megatron-Core's distributed optimizer shares parameters out among data-parallel ranks."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from distprobe.probe.model.layouts import FlatRange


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
