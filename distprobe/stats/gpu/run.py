"""Launches the Triton kernels, many tensors at a time, once they have passed a check."""

import contextlib
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distprobe.format.errors import DistprobeWarning
from distprobe.stats import accumulator, pieces, result, torch_kernel, transfer
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu.plan import Job
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece, Region

SCRATCH = 2**21  # float64s that one launch's parts may take, unless one tensor needs more
COLUMNS = 128
COMPILER = {"num_warps": 4, "enable_fp_fusion": True}  # left unsaid, some versions warn

_failed: set[torch.device] = set()


class Variant(NamedTuple):
    """What tensors must share to be in one launch. Each variant is compiled and checked once."""

    device: torch.device
    dtype: torch.dtype
    aligned: bool


def reduce(batch: Sequence[Piece], options: StatsOptions) -> Iterator[tuple[list[int], Tensor]]:
    """For each launch, the positions in `batch` that it covers, and an accumulator for each.

    The tensors must come from `pieces.readable`.
    """
    inverses: dict[tuple[int, torch.device], Tensor] = {}
    queues: dict[Variant, list[tuple[int, Job]]] = {}
    for position, piece in enumerate(batch):
        found = _job(piece, inverses)
        if found and _trusted(found[0], options):
            queues.setdefault(found[0], []).append((position, found[1]))
        else:
            yield [position], torch_kernel.reduce(piece, options)[None]
    limit = SCRATCH // accumulator.width(options, wide=False)
    for variant, queue in queues.items():
        for positions, jobs in _launches(queue, limit):
            yield positions, _launch(variant, jobs, options)


def _job(
    piece: Piece, inverses: dict[tuple[int, torch.device], Tensor]
) -> tuple[Variant, Job] | None:
    tensor, region, scale = piece
    dtype, device = tensor.dtype, tensor.device
    if dtype not in gpu_plan.KINDS or tensor.is_sparse or tensor.is_neg():
        return None
    plan = gpu_plan.plan(tensor.shape, tensor.stride(), dtype.itemsize, region)
    if plan is None or (scale is not None and dtype in pieces.WIDE):
        return None
    pieces.check_storage(tensor, plan.reach)
    address, inverse = tensor.data_ptr(), 0
    if scale is not None:
        if (id(scale), device) not in inverses:
            inverses[id(scale), device] = pieces.inverse(scale, device)
        inverse = inverses[id(scale), device].data_ptr()
    aligned = plan.whole_groups and address % 16 == 0
    return Variant(device, dtype, aligned), Job(plan, address, inverse)


def _launches(queue: list[tuple[int, Job]], limit: int) -> list[tuple[list[int], list[Job]]]:
    launches: list[tuple[list[int], list[Job]]] = []
    room = 0
    for position, job in queue:
        if job.plan.parts > room:
            launches.append(([], []))
            room = limit
        launches[-1][0].append(position)
        launches[-1][1].append(job)
        room -= job.plan.parts
    return launches


def constants(variant: Variant, options: StatsOptions) -> dict[str, Any]:
    """What `reduce_parts` is compiled for."""
    import triton.language as tl

    kind, element = gpu_plan.KINDS[variant.dtype]
    return {
        "KIND": kind,
        "ELEMENT": getattr(tl, element),
        "ALIGNED": variant.aligned,
        "N_BOUNDS": len(options.bounds),
        "BUCKETS": options.sketch,
        "HISTOGRAM": options.histogram,
        "WIDTH": accumulator.width(
            options, wide=False
        ),  # any integer's exponent is in a narrow bin
    }


def _launch(variant: Variant, jobs: Sequence[Job], options: StatsOptions) -> Tensor:
    from distprobe.stats.gpu import kernel as gpu_kernel

    device, width = variant.device, accumulator.width(options, wide=False)
    numbers, (boxes_at, owners_at, starts_at) = gpu_plan.table(jobs, variant.dtype, options)
    n_parts = starts_at - owners_at
    with _on(device):
        table = transfer.upload(torch.from_numpy(numbers), device)
        parts = torch.zeros((n_parts, width), dtype=torch.float64, device=device)
        accumulators = torch.empty((len(jobs), width), dtype=torch.float64, device=device)
        gpu_kernel.reduce_parts[(n_parts,)](
            table, parts, boxes_at, owners_at, **constants(variant, options), **COMPILER
        )
        gpu_kernel.join_parts[(len(jobs), -(-width // COLUMNS))](
            table, parts, accumulators, starts_at, WIDTH=width, COLUMNS=COLUMNS, **COMPILER
        )
    return accumulators


@contextlib.contextmanager
def _on(device: torch.device, aside: bool = False) -> Iterator[None]:
    """Triton launches on the current device and stream. Its interpreter has neither."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            if aside:
                stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        yield


@functools.cache
def _trusted(variant: Variant, options: StatsOptions) -> bool:
    if variant.device in _failed:
        return False
    try:
        with _on(variant.device, aside=True):  # so that it waits for none of the job's work
            _check(variant, options)
    except Exception as error:
        _failed.add(variant.device)
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        warnings.warn(
            f"distprobe's Triton kernel failed its check on {variant.device} ({reason}), so "
            "statistics come from plain torch, which gives the same rows far more slowly; "
            "check that Triton is installed and that torch.compile works on this machine",
            DistprobeWarning,
            stacklevel=2,
        )
        return False
    return True


def _check(variant: Variant, options: StatsOptions) -> None:
    """Raise unless Triton agrees with the torch kernel, on random bits and on scaled values."""
    device, dtype, aligned = variant
    shape = (600, 16) if aligned else (150, 37)
    top, left, columns = (2**33, 0, 16) if aligned else (2**33, 5, 99)
    region = Region((2**34, columns), (((top, shape[0]),), ((left, shape[1]),)))
    random = np.random.default_rng(0)
    raw = random.integers(0, 2 if dtype is torch.bool else 256, (*shape, dtype.itemsize), np.uint8)
    arbitrary = torch.from_numpy(raw).view(dtype).view(shape)
    ordinary = torch.from_numpy(random.integers(0, 100, shape)).float().to(dtype)
    for sample, scale in ((arbitrary, None), (ordinary, None if dtype in pieces.WIDE else 3.0)):
        inverses: dict[tuple[int, torch.device], Tensor] = {}
        moved = transfer.upload(sample.view(torch.uint8), device).view(dtype)
        found = _job(Piece(moved, region, scale), inverses)
        assert found is not None
        (pending,) = transfer.accumulators_to_host(_launch(variant, [found[1]], options))
        got = result.from_accumulator(pending.read(), options)
        expected = torch_kernel.reduce(Piece(sample, region, scale), options).numpy()
        for name, value in vars(result.from_accumulator(expected, options)).items():
            if not _close(getattr(got, name), value, rounded=name in _ROUNDED):
                raise ArithmeticError(f"its {name} of a {dtype} tensor is wrong")


_ROUNDED = ("mean", "abs_mean", "std", "rms", "l2", "sketch")


def _close(found: Any, expected: Any, rounded: bool) -> bool:
    if found == expected or not rounded:
        return found == expected
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
    return np.allclose(found, expected, rtol=1e-6, atol=1e-6 * scale)
