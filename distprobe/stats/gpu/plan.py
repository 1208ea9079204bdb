"""Describes a batch of tensors to the Triton kernels, as one array of integers."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from distprobe.stats import accumulator, pieces
from distprobe.stats.hashes import LANES
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Axis, Box, Region

# A box's fields. OFFSET is in bytes. GROUPS counts the groups of 16 global indices that its runs
# may touch, PER_RUN for each. Its axes follow, from the last, as size, stride and step.
ADDRESS, INVERSE, FIRST_PART, OFFSET, INDEX, GROUPS, PER_PART, PER_RUN, AXES = range(9)
MAX_AXES = 4
FIELDS = AXES + 3 * MAX_AXES

TILE = 32  # groups that a program reads at a time
MIN_PER_PART, MAX_PARTS, MAX_BOXES = 16 * TILE, 1024, 64
MAX_PER_PART = 2**14 * TILE  # each place of a tile counts in half a word
MAX_GROUPS = 2**30  # a box's groups are counted in 32 bits; indices and addresses in 64

# How each dtype is decoded, and the Triton type that it is loaded as.
KINDS = {
    torch.float32: ("float32", "uint32"),
    torch.bfloat16: ("bfloat16", "uint16"),
    torch.float16: ("float16", "uint16"),
    torch.int16: ("short", "int16"),
    torch.uint16: ("short", "uint16"),
    **{dtype: ("byte", "uint8") for dtype in pieces.NARROW if dtype.itemsize == 1},
    **{getattr(torch, name): ("wide", name) for name in ("int32", "int64", "uint32", "uint64")},
}


class Plan(NamedTuple):
    boxes: np.ndarray
    parts: int
    reach: int
    whole_groups: bool  # one run that starts and ends with a group, so loads can be vectors


class Job(NamedTuple):
    plan: Plan
    address: int
    inverse: int  # the address of a float32, or 0


@functools.lru_cache(maxsize=4096)
def plan(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, region: Region | None
) -> Plan | None:
    """How the kernel walks a tensor, or None if its strides or region are too irregular."""
    boxes = pieces.boxes(shape, strides, region) or [Box(0, 0, (Axis(0, 1, 1),))]
    if len(boxes) > MAX_BOXES or any(len(box.axes) > MAX_AXES for box in boxes):
        return None
    rows, parts = [], 0
    for offset, index, (*outer, run) in boxes:
        lead = index % LANES if all(axis.step % LANES == 0 for axis in outer) else LANES - 1
        per_run = max(-(-(lead + run.size) // LANES), 1)
        groups = per_run * math.prod(axis.size for axis in outer) if run.size else 0
        if groups > MAX_GROUPS:
            return None
        per_part = -(-groups // (MAX_PARTS // len(boxes) * TILE)) * TILE
        per_part = min(max(per_part, MIN_PER_PART), MAX_PER_PART)
        axes = (run, *reversed(outer), *[Axis(1, 0, 0)] * (MAX_AXES - 1 - len(outer)))
        head = 0, 0, parts, offset * itemsize, index, groups, per_part, per_run
        rows.append([*head, *(number for axis in axes for number in axis)])
        parts += max(-(-groups // per_part), 1)
    simple = len(boxes) == 1 and not outer and run.stride == 1
    whole_groups = simple and index % LANES == 0 and run.size % LANES == 0
    return Plan(np.array(rows, np.int64), parts, pieces.reach_of(shape, strides), whole_groups)


@functools.lru_cache(maxsize=256)
def _constants(dtype: torch.dtype, options: StatsOptions) -> np.ndarray:
    by_byte = pieces.byte_table(dtype) if dtype.itemsize == 1 else []
    edges = accumulator.edges(options, dtype.itemsize).view(np.int64)
    return np.concatenate([edges, np.array(by_byte, np.int64)])


def table(
    jobs: Sequence[Job], dtype: torch.dtype, options: StatsOptions
) -> tuple[np.ndarray, list[int]]:
    """The array, and where each of its sections after the first starts.

    They are: the bounds and the table of bytes; the boxes; each part's box; each job's first part.
    """
    boxes = np.concatenate([job.plan.boxes for job in jobs])
    starts = np.cumsum([0, *(job.plan.parts for job in jobs)], dtype=np.int64)
    n_boxes = [len(job.plan.boxes) for job in jobs]
    boxes[:, [ADDRESS, INVERSE]] = np.repeat([job[1:] for job in jobs], n_boxes, axis=0)
    boxes[:, FIRST_PART] += np.repeat(starts[:-1], n_boxes)
    n_parts = np.diff(boxes[:, FIRST_PART], append=starts[-1])
    owners = np.repeat(np.arange(len(boxes), dtype=np.int64), n_parts)
    sections = [_constants(dtype, options), boxes.ravel(), owners, starts]
    return np.concatenate(sections), np.cumsum([len(s) for s in sections[:-1]]).tolist()
