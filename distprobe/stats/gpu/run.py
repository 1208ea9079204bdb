"""Sorts tensors into launches of the Triton kernel, or hands them to plain torch."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distprobe.stats import fallback, pieces
from distprobe.stats.gpu import check, launch
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu.launch import Variant
from distprobe.stats.gpu.plan import Plan
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece

MAX_PARTS = 2**21 // gpu_plan.MOMENTS  # of a launch: 16 MiB, unless one tensor needs more
MAX_TENSORS = 1024

# A tensor's position in its batch, its plan and its address.
Job = tuple[int, Plan, int]


def reduce(batch: Sequence[Piece], options: StatsOptions) -> Iterator[tuple[list[int], Tensor]]:
    """For each launch, the positions in `batch` that it covers, and an accumulator for each.

    The tensors must hold their own values, as those from `pieces.readable` do.
    """
    queues: dict[tuple[torch.device, torch.dtype, int], list[Job]] = {}
    plain: list[int] = []
    for position, (tensor, region, scale) in enumerate(batch):
        dtype, plan = tensor.dtype, None
        if dtype in gpu_plan.KINDS and not (tensor.is_sparse or tensor.is_neg()):
            plan = gpu_plan.plan(tensor.shape, tensor.stride(), dtype.itemsize, region)
        if plan is None or (scale is not None and dtype in pieces.WIDE):
            plain.append(position)
            continue
        pieces.check_storage(tensor, plan.reach)
        queue = queues.setdefault((tensor.device, dtype, id(scale)), [])
        queue.append((position, plan, tensor.data_ptr()))
    for (device, dtype, _), queue in queues.items():
        scale = batch[queue[0][0]].scale
        variant = Variant(device, dtype, scale is not None, options)
        if not check.passes(variant):
            plain += [position for position, _, _ in queue]
            continue
        for jobs in _launches(queue):
            positions, plans, addresses = zip(*jobs, strict=True)
            yield list(positions), launch.launch(variant, plans, addresses, scale)
    for position in plain:
        yield [position], fallback.reduce(batch[position], options)


def _launches(queue: list[Job]) -> Iterator[list[Job]]:
    start = parts = 0
    for at, (_, plan, _) in enumerate(queue):
        parts += plan.parts
        if at > start and (parts > MAX_PARTS or at - start == MAX_TENSORS):
            yield queue[start:at]
            start, parts = at, plan.parts
    yield queue[start:]
