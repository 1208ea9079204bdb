"""Runs the CPU kernel on tensors, on several threads when they are large."""

import contextlib
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from distprobe.stats import accumulator, pieces
from distprobe.stats.cpu import plan as cpu_plan
from distprobe.stats.cpu.compile import compiled
from distprobe.stats.hashes import LANES
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Region

# A tensor's size alone decides how it is cut, so its row is the same on any number of threads.
PART, MAX_PARTS = 2**19, 64
WORTH_SHARING = 2**16  # elements; a smaller tensor takes less time than waking a thread

Task = Callable[[], None]


class _Job(NamedTuple):
    kernel: Callable[..., None]
    plan: np.ndarray
    setup: np.ndarray
    numel: int
    reach: int
    width: int
    scratch: int
    wide: bool


@functools.lru_cache(maxsize=4096)
def _job(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    region: Region | None,
    options: StatsOptions,
) -> _Job | None:
    wide = dtype in pieces.WIDE
    kernel = compiled(wide) if wide or dtype in pieces.NARROW else None
    if kernel is None:
        return None
    plan, setup = cpu_plan.plan(shape, strides, region), cpu_plan.setup(dtype, options)
    reach, scratch = int(plan[cpu_plan.REACH]), (options.sketch + 2) * (LANES + 1)
    width = accumulator.width(options, wide)
    return _Job(kernel, plan, setup, shape.numel(), reach, width, scratch, wide)


def start(
    tensor: Tensor,
    region: Region | None,
    scale: float | Tensor | None,
    options: StatsOptions,
    tasks: list[Task],
) -> np.ndarray | None:
    """Reduce a strided CPU tensor, or return None if the kernel cannot take it.

    The result is its accumulator, or a row for each part's. A large tensor's work is only appended
    to `tasks`, and the result is not filled in until `finish` has run them.
    """
    job = _job(tensor.shape, tensor.stride(), tensor.dtype, region, options)
    if job is None:
        return None
    kernel, plan, setup, numel, reach, width, scratch, wide = job
    pieces.check_storage(tensor, reach)
    inverse = 1.0 if scale is None else pieces.host_inverse(float(scale))
    if numel < WORTH_SHARING:
        out = np.empty(width)
        kernel(tensor.data_ptr(), plan, setup, inverse, 0, numel, out, np.empty(scratch))
        # Each Python float that a job logs comes this way, and waits in memory for the writer.
        return accumulator.narrowed(out, options) if wide else out

    def reduce(begin: int, end: int, out: np.ndarray) -> None:
        kernel(tensor.data_ptr(), plan, setup, inverse, begin, end, out, np.empty(scratch))

    parts = min(max(numel // PART, 1), MAX_PARTS)
    cuts = [numel * part // parts & -LANES for part in range(parts)] + [numel]
    outs = np.empty((parts, width))
    tasks += [functools.partial(reduce, cuts[at], cuts[at + 1], outs[at]) for at in range(parts)]
    return outs if parts > 1 else outs[0]


def finish(tasks: list[Task]) -> None:
    """Do the tasks, on as many threads as torch would use."""
    waiting = iter(tasks)

    def work() -> None:
        for task in waiting:
            task()

    helpers = []
    # set_flush_denormal holds for one thread only, and would make the others round differently.
    if len(tasks) > 1 and not _flushes_subnormals():
        with contextlib.suppress(RuntimeError):  # no new threads once the interpreter is exiting
            for _ in range(min(torch.get_num_threads(), len(tasks)) - 1):
                helpers.append(_pool(os.getpid()).submit(work))
    work()
    for helper in helpers:
        if not helper.cancel():
            helper.result()


def _flushes_subnormals(smallest: float = 5e-324) -> bool:
    return smallest * 2 == 0


@functools.cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """A forked child has none of its parent's threads, so each process has a pool of its own."""
    return ThreadPoolExecutor(os.cpu_count(), "distprobe-stats")
