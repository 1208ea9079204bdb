"""Describes a tensor and the options to the CPU kernel, as arrays of integers."""

import functools
import math

import numpy as np
import torch

from distprobe.stats import accumulator, pieces
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Axis, Box, Region

# What must be done to an element's bits to make them a float's.
AS_IS, BFLOAT16, FLOAT16, INT16, INT32, SIGNED, UNSIGNED = range(7)
IN_BLOCK = -1  # nothing: it has been copied and widened already
_WIDENING = {
    torch.bfloat16: BFLOAT16,
    torch.float16: FLOAT16,
    torch.int16: INT16,
    torch.int32: INT32,
    torch.int64: SIGNED,
    **dict.fromkeys((torch.uint16, torch.uint32, torch.uint64), UNSIGNED),
}

# A setup has these fields, then the float32 bits of each byte, then the rank of each bound.
ITEMSIZE, WIDEN, IN_PLACE, HISTOGRAM, BUCKETS, N_BOUNDS, TABLE = range(7)
BOUNDS = TABLE + 256
# A plan has these, then each box's numel, offset, index, and axes from the last to the first.
REACH, N_AXES, BOXES = range(3)
TILE = 64


@functools.lru_cache(maxsize=256)
def setup(dtype: torch.dtype, options: StatsOptions) -> np.ndarray:
    in_place = dtype in (torch.float32, torch.bfloat16, torch.float16)
    fields = [dtype.itemsize, _WIDENING.get(dtype, AS_IS), in_place]
    fields += [options.histogram, options.sketch]
    edges = accumulator.edges(options, dtype.itemsize)
    bits = edges.view(np.int64) if dtype in pieces.WIDE else edges.astype(np.float32).view(np.int32)
    ranks = np.where(bits < 0, np.iinfo(bits.dtype).min - bits, bits)
    table = pieces.byte_table(dtype) if dtype.itemsize == 1 else [0] * 256
    return np.array([*fields, len(ranks), *table, *ranks], np.int64)


def plan(shape: tuple[int, ...], strides: tuple[int, ...], region: Region | None) -> np.ndarray:
    boxes = [tile for box in pieces.boxes(shape, strides, region) for tile in _tiles(box)]
    n_axes = max([2, *(len(box.axes) for box in boxes)])
    numbers = [pieces.reach_of(shape, strides), n_axes]
    for offset, index, axes in boxes:
        numbers += [math.prod(axis.size for axis in axes), offset, index]
        for axis in (*reversed(axes), *[Axis(1, 0, 0)] * (n_axes - len(axes))):
            numbers += axis
    return np.array(numbers, np.int64)


def _tiles(box: Box) -> list[Box]:
    """A transposed box in strips, so that each cache line is used up before it is evicted."""
    *outer, (size, stride, _) = box.axes
    if size <= TILE or all(axis.stride >= stride for axis in outer):
        return [box]
    outer.sort(key=lambda axis: -axis.stride)
    strips, rest = divmod(size, TILE)
    tiled = (Axis(strips, TILE * stride, TILE), *outer, Axis(TILE, stride, 1))
    edge = Box(
        box.offset + (size - rest) * stride,
        box.first + size - rest,
        (*outer, Axis(rest, stride, 1)),
    )
    return [box._replace(axes=tiled), edge][: 2 if rest else 1]
