"""Sorts tensors into launches of the Triton kernel, or hands them to plain torch.

A job measures the same kinds of tensor in every step, so a batch is sorted once, and known again
by its tensors' forms.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from operator import attrgetter

import torch
from torch import Tensor

from distprobe.stats import fallback, pieces
from distprobe.stats.gpu import check, launch
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu.launch import Launch, Variant
from distprobe.stats.gpu.plan import Plan
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece, PieceLike, Region

MAX_PARTS = 2**21 // gpu_plan.MOMENTS  # of a launch: 16 MiB, unless one tensor needs more
MAX_TENSORS = 1024

_form = attrgetter("shape", "dtype", "device")
_UNSCALED = -1

Positions = tuple[int, ...]


def reduce(
    batch: Sequence[PieceLike], options: StatsOptions
) -> Iterator[tuple[Sequence[int], Tensor]]:
    """For each launch, the positions in `batch` that it covers, and an accumulator for each.

    The tensors must be strided and hold their own values.
    """
    tensors, regions, scales = zip(*batch, strict=True)
    # Each scale goes by the first position that has it, since the scale itself is new in each step.
    sharing = map({id(None): _UNSCALED}.setdefault, map(id, scales), itertools.count())
    launches, plain = _sort(
        tuple(map(_form, tensors)),
        tuple(map(Tensor.stride, tensors)),
        tuple(map(Tensor.is_neg, tensors)),
        regions,
        tuple(sharing),
        options,
    )
    for positions, prepared in launches:
        if not check.passes(prepared.variant):
            plain += positions
            continue
        own = tensors if len(positions) == len(tensors) else [tensors[at] for at in positions]
        addresses = pieces.addresses(own, prepared.reaches, prepared.variant.dtype.itemsize)
        yield positions, launch.launch(prepared, addresses, scales[positions[0]])
    for position in plain:
        yield [position], fallback.reduce(Piece(*batch[position]), options)


@functools.lru_cache(maxsize=64)
def _sort(
    forms: tuple[tuple[torch.Size, torch.dtype, torch.device], ...],
    strides: tuple[tuple[int, ...], ...],
    negated: tuple[bool, ...],
    regions: tuple[Region | None, ...],
    scales: tuple[int, ...],
    options: StatsOptions,
) -> tuple[tuple[tuple[Positions, Launch], ...], Positions]:
    """The launches, and the positions of the tensors that the kernel cannot read."""
    queues: dict[tuple[torch.device, torch.dtype, int], list[tuple[int, Plan]]] = {}
    plain = []
    for at, (shape, dtype, device) in enumerate(forms):
        plan = None
        if dtype in gpu_plan.KINDS and not negated[at]:
            plan = gpu_plan.plan(shape, strides[at], dtype.itemsize, regions[at])
        if plan is None or (scales[at] != _UNSCALED and dtype in pieces.WIDE):
            plain.append(at)
        else:
            queues.setdefault((device, dtype, scales[at]), []).append((at, plan))
    launches = []
    for (device, dtype, scale), queue in queues.items():
        variant = Variant(device, dtype, scale != _UNSCALED, options)
        for part in _within_limits(queue):
            positions, plans = zip(*part, strict=True)
            launches.append((positions, Launch(variant, plans)))
    return tuple(launches), tuple(plain)


def _within_limits(queue: list[tuple[int, Plan]]) -> Iterator[list[tuple[int, Plan]]]:
    start = parts = 0
    for at, (_, plan) in enumerate(queue):
        parts += plan.parts
        if at > start and (parts > MAX_PARTS or at - start == MAX_TENSORS):
            yield queue[start:at]
            start, parts = at, plan.parts
    yield queue[start:]
