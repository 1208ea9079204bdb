"""Describes a batch of tensors to the Triton kernel, as one array of integers."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from distprobe.stats import accumulator, pieces
from distprobe.stats.hashes import LANES
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Axis, Box, Region

# A box's fields. It belongs to tensor number TENSOR of the launch, which has N_PARTS parts from
# FIRST_PART on. OFFSET is in bytes from the launch's first tensor. GROUPS counts the groups of 16
# global indices that the box's runs may touch, and a run has RUN elements, STRIDE apart.
TENSOR, FIRST_PART, OFFSET, N_PARTS, INDEX, GROUPS, PER_PART, DENSE, RUN, STRIDE, AXES = range(11)
# Its axes follow, each as a size and as what a move along it adds to the address, to the global
# index and to the group's place in its run.
MAX_AXES, AXIS_FIELDS = 4, 4
FIELDS = AXES + AXIS_FIELDS * MAX_AXES

TILE = 32  # groups that a program reads at a time
MOMENTS = 6  # float64s of scratch memory that a part takes
MIN_TILES, MAX_TILES = 8, 128  # in a part. The histogram's counters hold up to 255.
WANTED_PARTS, MAX_BOXES = 1024, 64  # of a tensor
MAX_GROUPS = 2**30  # a box's groups are counted in 32 bits; indices and addresses in 64

# How each dtype is decoded, and the Triton type that it is loaded as.
KINDS = {
    torch.float32: ("float32", "uint32"),
    torch.bfloat16: ("bfloat16", "uint16"),
    torch.float16: ("float16", "int16"),
    torch.int16: ("short", "int16"),
    torch.uint16: ("short", "uint16"),
    **{dtype: ("byte", "uint8") for dtype in pieces.NARROW if dtype.itemsize == 1},
    **{getattr(torch, name): ("wide", name) for name in ("int32", "int64", "uint32", "uint64")},
}


@dataclass(frozen=True, eq=False)
class Plan:
    """How the kernel walks one tensor. Plans are cached, and compared by identity."""

    boxes: np.ndarray
    first_parts: np.ndarray
    parts: int
    reach: int


@functools.lru_cache(maxsize=4096)
def plan(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, region: Region | None
) -> Plan | None:
    """A tensor's plan, or None if its strides or region are too irregular."""
    boxes = pieces.boxes(shape, strides, region) or [Box(0, 0, (Axis(0, 1, 1),))]
    if len(boxes) > MAX_BOXES or any(len(box.axes) > MAX_AXES for box in boxes):
        return None
    tiles = math.prod(shape) // (LANES * TILE * WANTED_PARTS)
    per_part = TILE * min(max(tiles, MIN_TILES), MAX_TILES)
    rows = np.array(
        [_row(*cut, itemsize, per_part) for box in boxes for cut in _cut(box)], np.int64
    )
    if rows[:, GROUPS].max() > MAX_GROUPS:
        return None
    parts = np.maximum(-(-rows[:, GROUPS] // per_part), 1)
    rows[:, N_PARTS] = parts.sum()
    return Plan(rows, np.cumsum(parts) - parts, int(parts.sum()), pieces.reach_of(shape, strides))


def _cut(box: Box) -> Iterator[tuple[Box, bool]]:
    """Parts a contiguous box into its whole tiles, which are dense, and the ends around them."""
    offset, index, (*outer, run) = box
    head = -index % LANES
    body = max(run.size - head, 0) // (LANES * TILE) * (LANES * TILE)
    if outer or run.stride != 1 or not body:
        yield box, False
        return
    ranges = (head, body, True), (0, head, False), (head + body, run.size - head - body, False)
    for start, size, dense in ranges:
        if size:
            yield Box(offset + start, index + start, (Axis(size, 1, 1),)), dense


def _row(box: Box, dense: bool, itemsize: int, per_part: int) -> list[int]:
    offset, index, (*outer, run) = box
    lead = index % LANES if all(axis.step % LANES == 0 for axis in outer) else LANES - 1
    per_run = max(-(-(lead + run.size) // LANES), 1)
    groups = per_run * math.prod(axis.size for axis in outer) if run.size else 0
    # Groups are numbered in the order of memory, so that a tile of a transposed or channels-last
    # tensor uses all of the cache lines that it loads.
    by_distance = [(run.stride * LANES, (per_run, 0, 0, 1))]
    by_distance += [(axis.stride, (*axis, 0)) for axis in outer]
    axes = [axis for _, axis in sorted(by_distance)]
    axes += [(1, 0, 0, 0)] * (MAX_AXES - len(axes))
    head = 0, 0, offset * itemsize, 0, index, groups, per_part, dense, run.size, run.stride
    return [*head, *(number for axis in axes for number in axis)]


@functools.lru_cache(maxsize=256)
def _constants(dtype: torch.dtype, options: StatsOptions) -> np.ndarray:
    by_byte = pieces.byte_table(dtype) if dtype.itemsize == 1 else []
    edges = accumulator.edges(options, dtype.itemsize).view(np.int64)
    return np.concatenate([edges, np.array(by_byte, np.int64)])


class Table:
    """What the kernel reads of a launch: each box's first part, the boxes, the bounds and the
    table of bytes. Only the tensors' addresses differ from step to step."""

    def __init__(self, plans: Sequence[Plan], dtype: torch.dtype, options: StatsOptions) -> None:
        boxes = np.concatenate([each.boxes for each in plans])
        parts = np.array([each.parts for each in plans], np.int64)
        owners = np.repeat(np.arange(len(plans)), [len(each.boxes) for each in plans])
        boxes[:, TENSOR] = owners
        boxes[:, FIRST_PART] = (np.cumsum(parts) - parts)[owners]
        firsts = boxes[:, FIRST_PART] + np.concatenate([each.first_parts for each in plans])
        self.n_boxes, self.n_parts = len(boxes), int(parts.sum())
        self._owners = owners
        self._numbers = np.concatenate([firsts, boxes.ravel(), _constants(dtype, options)])

    def at(self, offsets: Sequence[int]) -> np.ndarray:
        """The array for tensors at these distances, in bytes, from the first."""
        numbers, start = self._numbers.copy(), self.n_boxes + OFFSET
        column = numbers[start : start + self.n_boxes * FIELDS : FIELDS]
        column += np.array(offsets, np.int64)[self._owners]
        return numbers
