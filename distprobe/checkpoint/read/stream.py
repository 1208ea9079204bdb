"""Reads a stored tensor in row-major order, a bounded chunk at a time.

Files are read, never mapped: a mapped file that shrinks kills the process.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, BinaryIO

import numpy as np
import torch

from distprobe.checkpoint.formats.gguf_file import dequantize
from distprobe.checkpoint.formats.section import Source, open_source
from distprobe.checkpoint.formats.stored import (
    ITEM_SIZES,
    Block,
    BlockEncoding,
    Shape,
    StoredTensor,
    row_major,
    span,
)
from distprobe.checkpoint.problems import truncated

# In elements, so that two dtypes of one tensor are cut in the same places.
CHUNK = 1 << 21
# A strided read may take this many elements, however few of them it needs.
_SMALL_READ = 1 << 14
_CARRIERS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}
# Quantised and packed values are measured as the integers that hold them.
_AS_INTEGERS = {
    "qint8": "int8",
    "quint8": "uint8",
    "qint32": "int32",
    "bits8": "uint8",
    "bits16": "int16",
    "float4_e2m1fn_x2": "uint8",
}


def torch_dtype(stored: StoredTensor) -> torch.dtype:
    return getattr(torch, _AS_INTEGERS.get(stored.dtype, stored.dtype))


def _boxes(shape: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The origin and shape of boxes that follow each other in row-major order."""
    if math.prod(shape) <= CHUNK:
        yield (0,) * len(shape), shape
        return
    dim, inner = next((d, size) for d, size in enumerate(row_major(shape)) if size <= CHUNK)
    rows, rest = CHUNK // inner, shape[dim + 1 :]
    for outer in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], rows):
            origin = (*outer, start, *(0 for _ in rest))
            yield origin, (*(1 for _ in outer), min(rows, shape[dim] - start), *rest)


def _read_into(out: np.ndarray, file: BinaryIO, offset: int) -> None:
    file.seek(offset)
    if file.readinto(out.reshape(-1).view(np.uint8)) != out.nbytes:  # type: ignore[attr-defined]
        raise truncated("the file became shorter while it was read")


def _fill(out: np.ndarray, file: BinaryIO, offset: int, strides: Shape) -> None:
    """Copy into `out` the elements that lie at `strides` from byte `offset`."""
    # The stride of a dimension of size 1 is arbitrary.
    strides = tuple(s if size > 1 else 0 for s, size in zip(strides, out.shape, strict=True))
    steps = tuple(stride * out.itemsize for stride in strides)
    needed = span(out.shape, strides)
    same = all(a in (0, b) for a, b in zip(steps, out.strides, strict=True))
    if out.flags.c_contiguous and same and needed == out.size:
        _read_into(out, file, offset)
    elif needed <= max(2 * out.size, _SMALL_READ):
        raw = np.empty(needed, out.dtype)
        _read_into(raw, file, offset)
        out[...] = np.lib.stride_tricks.as_strided(raw, out.shape, steps)
    else:
        dim = strides.index(max(strides))
        half, before = out.shape[dim] // 2, (slice(None),) * dim
        _fill(out[(*before, slice(half))], file, offset, strides)
        _fill(out[(*before, slice(half, None))], file, offset + half * steps[dim], strides)


class _OpenSource(ExitStack):
    """Keeps the last source open, so that a compressed one is inflated only once."""

    _source: Source | None = None

    def file(self, source: Source) -> BinaryIO:
        if source != self._source:
            self.close()
            self._source, self._file = source, self.enter_context(open_source(source))
        return self._file


def _copy_overlap(out: np.ndarray, origin: Shape, block: Block, opened: _OpenSource) -> None:
    """Fill the part of `out`, a box of the tensor from index `origin`, that `block` holds."""
    # The ellipsis keeps a 0-dimensional array a view.
    section: list[Any] = [...]
    skipped = 0
    for dim, start in enumerate(origin):
        low = max(start, block.origin[dim])
        high = min(start + out.shape[dim], block.origin[dim] + block.shape[dim])
        if low >= high:
            return
        section.append(slice(low - start, high - start))
        skipped += (low - block.origin[dim]) * block.strides[dim]
    offset = block.offset + skipped * out.itemsize
    _fill(out[tuple(section)], opened.file(block.source), offset, block.strides)


def _decoded(
    file: BinaryIO, offset: int, encoding: BlockEncoding, first: int, count: int
) -> np.ndarray:
    """`count` values from number `first` on, of the quantised tensor that starts at `offset`."""
    skipped = first % encoding.block_size
    blocks = np.empty(encoding.nbytes(skipped + count + encoding.block_size - 1), np.uint8)
    _read_into(blocks, file, offset + encoding.nbytes(first))
    return dequantize(blocks, encoding.name)[skipped : skipped + count]


def _read_box(stored: StoredTensor, origin: Shape, shape: Shape, opened: _OpenSource) -> np.ndarray:
    if stored.encoding:
        (block,) = stored.blocks
        first = sum(index * stride for index, stride in zip(origin, block.strides, strict=True))
        file = opened.file(block.source)
        return _decoded(file, block.offset, stored.encoding, first, math.prod(shape))
    out: np.ndarray = np.zeros(shape, _CARRIERS[ITEM_SIZES[stored.dtype]])
    for block in stored.blocks:
        _copy_overlap(out, origin, block, opened)
    flat = out.reshape(-1)
    if "big_endian" in stored.flags:
        # The two parts of a complex number are swapped one by one.
        width = out.itemsize // 2 if stored.dtype.startswith("complex") else out.itemsize
        flat.view(f"u{width}").byteswap(inplace=True)
    return flat


def chunks(stored: StoredTensor) -> Iterator[torch.Tensor]:
    """The tensor's elements as flat tensors of at most `CHUNK`. An empty one gives none."""
    if 0 in stored.shape:
        return
    with _OpenSource() as opened:
        for origin, shape in _boxes(stored.shape):
            values = _read_box(stored, origin, shape, opened)
            chunk = torch.from_numpy(values).view(torch_dtype(stored))
            if "conj" in stored.flags:
                chunk = chunk.conj().resolve_conj()
            yield -chunk if "neg" in stored.flags else chunk


def read_whole(stored: StoredTensor) -> torch.Tensor:
    whole = torch.empty(stored.shape, dtype=torch_dtype(stored), device="cpu")
    flat, start = whole.view(-1), 0
    for chunk in chunks(stored):
        flat[start : start + len(chunk)] = chunk
        start += len(chunk)
    return whole
