"""What can be read of a model under DeepSpeed, whose ZeRO stages keep gradients to themselves."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from distprobe.probe.model.layouts import Layout
from distprobe.stats import Region

# The kinds of row that ZeRO 1 to 3 hold in flat buffers of their own.
HIDDEN_KINDS = frozenset({"grad", "unclipped_grad", "optimizer_state"})


def is_engine(module: nn.Module) -> bool:
    return any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__)


def hides_gradients(engine: Any) -> bool:
    return engine is not None and bool(engine.zero_optimization_stage())


def loss_scale(engine: Any) -> float | None:
    """The scale of DeepSpeed's own fp16 scaler."""
    if engine is None or not engine.fp16_enabled():
        return None
    return float(getattr(engine.optimizer, "loss_scale", None) or engine.optimizer.cur_scale)


def is_partitioned(parameter: Any) -> bool:
    return hasattr(parameter, "ds_tensor")


def _span(parameter: Any) -> tuple[int, int]:
    size, total = parameter.ds_tensor.numel(), math.prod(parameter.ds_shape)
    start = min(parameter.ds_process_group.rank() * size, total)
    return start, min(size, total - start)


def partition(parameter: Any) -> Tensor:
    """This rank's part of a ZeRO 3 parameter, without the padding."""
    return parameter.ds_tensor[: _span(parameter)[1]]


def partition_layout(parameter: Any, base: Layout) -> Layout:
    group, shape = parameter.ds_process_group, tuple(parameter.ds_shape)
    region = Region((math.prod(shape),), ((_span(parameter),),))
    layout = replace(base.whole(1), global_shape=shape, region=region)
    return replace(layout, shard=group.rank(), n_shards=group.size())
