"""One launch of the Triton kernel."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distprobe.stats import accumulator, pieces, transfer
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu.plan import Plan
from distprobe.stats.hashes import LANES
from distprobe.stats.options import StatsOptions

COMPILER = {"num_warps": 1, "enable_fp_fusion": True}  # left unsaid, some versions warn
MAX_SLOTS = 16  # a longer sketch than these hold is summed with atomics


class Variant(NamedTuple):
    """What tensors must share to be in one launch. Each variant is compiled and checked once."""

    device: torch.device
    dtype: torch.dtype
    scaled: bool
    options: StatsOptions


def _slots(buckets: int) -> int:
    """How many of a sketch's buckets each thread holds, or 1 if it holds none."""
    wraps = buckets & (buckets - 1) == 0
    reach = buckets if wraps else buckets + LANES - 1
    slots = max(2, 1 << (-(-reach // LANES) - 1).bit_length())
    return slots if buckets and slots <= MAX_SLOTS else 1


@functools.cache
def constants(variant: Variant) -> dict[str, Any]:
    """What the kernel is compiled for."""
    import triton.language as tl

    (kind, element), options = gpu_plan.KINDS[variant.dtype], variant.options
    return {
        "KIND": kind,
        "ELEMENT": getattr(tl, element),
        "SCALED": variant.scaled,
        "N_BOUNDS": len(options.bounds),
        "BUCKETS": options.sketch,
        "SLOTS": _slots(options.sketch),
        "HISTOGRAM": options.histogram,
        # Any integer's exponent is in a narrow bin.
        "WIDTH": accumulator.width(options, wide=False),
    }


class Launch:
    """Tensors of these plans, in one launch. It is made once, and launched in every step."""

    def __init__(self, variant: Variant, plans: Sequence[Plan]) -> None:
        self.variant, self.reaches = variant, tuple(plan.reach for plan in plans)
        self.table = gpu_plan.Table(plans, variant.dtype, variant.options)

    @functools.cached_property
    def keywords(self) -> dict[str, Any]:
        return constants(self.variant) | COMPILER


def launch(prepared: Launch, addresses: Sequence[int], scale: float | Tensor | None) -> Tensor:
    """Queue the reduction of the tensors at these addresses. Returns an accumulator for each."""
    device, stream = prepared.variant.device, None
    # Triton launches on the current device and stream. Its interpreter has neither.
    if device.type == "cuda":
        if device.index != torch.cuda.current_device():
            with torch.cuda.device(device):
                return launch(prepared, addresses, scale)
        stream = torch.cuda.current_stream(device).cuda_stream
    first, keywords, n_parts = addresses[0], prepared.keywords, prepared.table.n_parts
    table = _uploaded(prepared, tuple(map(first.__rsub__, addresses)), stream)
    out = torch.zeros(len(addresses), keywords["WIDTH"], dtype=torch.float64, device=device)
    moments = out.new_empty(n_parts * gpu_plan.MOMENTS)
    scale_at, inverse = 0, 1.0
    if isinstance(scale, Tensor) and scale.device == device and scale.dtype is torch.float32:
        scale_at = scale.data_ptr()
    elif isinstance(scale, Tensor) and not scale.is_cpu:
        scale_at = (scale := scale.detach().to(device, torch.float32)).data_ptr()
    elif scale is not None:
        inverse = pieces.host_inverse(float(scale))
    pointers = table.data_ptr(), out.data_ptr(), moments.data_ptr(), first, scale_at
    _kernel()[(n_parts,)](*pointers, prepared.table.n_boxes, inverse, **keywords)
    return out


@functools.cache
def _kernel() -> Any:
    from distprobe.stats.gpu import kernel

    return kernel.reduce_parts


@functools.lru_cache(maxsize=64)
def _uploaded(prepared: Launch, offsets: tuple[int, ...], stream: int | None) -> Tensor:
    """A launch's table on the device.

    A job's tensors often lie at the same distances in every step, so the table is kept. Only the
    stream that uploaded it knows that it has arrived.
    """
    return transfer.upload(torch.from_numpy(prepared.table.at(offsets)), prepared.variant.device)
