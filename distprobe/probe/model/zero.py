"""The parameters of a model under DeepSpeed's ZeRO 3, of which each rank holds a flat range."""

import math
from typing import Any

from torch import Tensor, nn

from distprobe.probe.model.layouts import FlatRange, Layout, flat_layout


def is_engine(module: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_tensor")


def partition_range(parameter: Any) -> FlatRange:
    group, size = parameter.ds_process_group, parameter.ds_tensor.ds_numel
    total = math.prod(parameter.ds_shape)
    start = min(group.rank() * size, total)
    return FlatRange(start, min(size, total - start), group.rank(), group.size())


def partition(parameter: Any) -> Tensor | None:
    """This rank's part of the parameter without the padding, or None if it is on NVMe."""
    length = partition_range(parameter).length
    return parameter.ds_tensor[:length] if parameter.ds_tensor.numel() >= length else None


def partition_layout(parameter: Any, base: Layout) -> Layout:
    part = partition_range(parameter)
    return flat_layout(base.whole(part.n_ranks), tuple(parameter.ds_shape), part)
