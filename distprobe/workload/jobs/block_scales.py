"""The scale of each block's output over a whole evaluation, on all ranks."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import distprobe
from distprobe.workload.model.parallel import find_blocks


@dataclass(frozen=True)
class ActivationScale:
    numel: int
    finite: int
    # Over the finite values; None if there are none.
    rms: float | None
    abs_max: float | None


def merge_scales(scales: Iterable[ActivationScale]) -> ActivationScale:
    scales = list(scales)
    numel, finite = sum(s.numel for s in scales), sum(s.finite for s in scales)
    if not finite:
        return ActivationScale(numel, 0, None, None)
    rms = math.hypot(*((s.rms or 0) * math.sqrt(s.finite / finite) for s in scales))
    return ActivationScale(numel, finite, rms, max(s.abs_max or 0.0 for s in scales))


def _first_tensor(output: Any) -> Tensor | None:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list):
        return next((t for t in map(_first_tensor, output) if t is not None), None)
    return output if isinstance(output, Tensor) else None


@contextmanager
def recording_block_scales(model: nn.Module) -> Iterator[dict[str, ActivationScale]]:
    """Yield each block's scale on this rank, kept up to date whatever the probes select."""
    scales: dict[str, ActivationScale] = {}

    def measure(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        if (tensor := _first_tensor(output)) is not None:
            stats: Any = distprobe.tensor_stats(tensor, histogram=False, sketch=0)
            finite = stats.numel - stats.n_nan - stats.n_inf
            scale = ActivationScale(stats.numel, finite, stats.rms, stats.abs_max)
            scales[name] = merge_scales([scales[name], scale]) if name in scales else scale

    inner = model.module if isinstance(model, DistributedDataParallel) else model
    with ExitStack() as hooks:
        for name, block in find_blocks(inner).items():
            hooks.enter_context(block.register_forward_hook(partial(measure, name)))
        yield scales
