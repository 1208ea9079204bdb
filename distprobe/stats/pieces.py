"""A local tensor, its place in the global one, and the boxes that the kernels walk."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from distprobe.format.errors import InputError

Spans = tuple[tuple[int, int], ...]


class Region(NamedTuple):
    """Where a rank's shard lies in the global tensor.

    `spans` has, for each dimension, the (start, length) ranges that the shard holds, in local
    order. A one-dimensional region with one range also places a tensor of any shape, as if it were
    flattened.
    """

    global_shape: tuple[int, ...]
    spans: tuple[Spans, ...]


class Piece(NamedTuple):
    """A tensor to measure: a whole one, or a rank's shard of one, which `region` places."""

    tensor: Tensor
    region: Region | None = None
    scale: float | Tensor | None = None  # a loss scale, to be divided out


# A piece's fields in a plain tuple, which takes a tenth of the time to make.
PieceLike = tuple[Tensor, Region | None, float | Tensor | None]


class Axis(NamedTuple):
    size: int
    stride: int  # in memory, in elements
    step: int  # in the global row-major index


class Box(NamedTuple):
    """Elements whose address and global index are both linear in their coordinates.

    The last axis has step 1, so a box is made of runs of consecutive indices.
    """

    offset: int
    first: int  # the global index of its first element
    axes: tuple[Axis, ...]


def _dtypes(*names: str) -> frozenset[torch.dtype]:
    return frozenset(getattr(torch, name) for name in names if hasattr(torch, name))


FLOAT8 = _dtypes(*(f"float8_{n}" for n in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")))
WIDE = _dtypes("float64", "int32", "int64", "uint32", "uint64")
NARROW = FLOAT8 | _dtypes(
    "float32", "bfloat16", "float16", "int16", "uint16", "int8", "uint8", "bool"
)


def readable(tensor: Tensor) -> Tensor:
    """The same values as an ordinary strided or sparse COO tensor. Raises if there are none."""
    if not isinstance(tensor, Tensor):
        raise InputError(
            f"expected a torch.Tensor, found {type(tensor).__name__}; use torch.as_tensor on it"
        )
    if tensor.is_meta:
        raise InputError("a tensor on the meta device has no values; materialize it first")
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError("a lazy module's tensor has no values until its first forward; run one")
    tensor = tensor.detach()
    if tensor.is_nested:
        return readable(torch.cat([part.reshape(-1) for part in tensor.unbind()]))
    if type(tensor) is not Tensor:
        if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise InputError(
                f"a {type(tensor).__name__} does not hold its values itself; "
                "pass the ordinary tensor that it stands for"
            )
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.is_mkldnn:
        return tensor.to_dense()
    if tensor.dtype not in NARROW and tensor.dtype not in WIDE and not tensor.is_complex():
        raise InputError(
            f"{tensor.dtype} is a packed dtype with no statistics; unpack the tensor, "
            "or view it as torch.uint8 for those of its bytes"
        )
    return tensor if tensor.layout is torch.strided else tensor.to_sparse_coo()


def check_storage(tensor: Tensor, reach: int) -> None:
    """Raise if the storage is too small: FSDP frees it, and a read would crash the process."""
    needed = (tensor.storage_offset() + reach) * tensor.element_size()
    try:
        freed = reach and (tensor.untyped_storage().nbytes() < needed or not tensor.data_ptr())
    except RuntimeError:
        raise InputError(
            "this tensor has no memory of its own, as inside torch.func.vmap or grad; "
            "measure what the transform returns"
        ) from None
    if freed:
        raise InputError(
            f"the memory of this tensor of shape {list(tensor.shape)} has been freed, as FSDP "
            "does between uses; read it while it is gathered"
        )


def addresses(tensors: Sequence[Tensor], reaches: Sequence[int], itemsize: int) -> list[int]:
    """Where each tensor starts, once `check_storage` holds for all."""
    with suppress(RuntimeError):
        found = list(map(Tensor.data_ptr, tensors))
        ends = map(operator.add, map(Tensor.storage_offset, tensors), reaches)
        sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        if all(found) and all(map(operator.le, map(itemsize.__mul__, ends), sizes)):
            return found
    # An empty tensor has no address either, and needs none.
    for tensor, reach in zip(tensors, reaches, strict=True):
        check_storage(tensor, reach)
    return [tensor.data_ptr() for tensor in tensors]


def reach_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
    """How many elements of memory a tensor stretches over."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def placed(shape: tuple[int, ...], region: Region | None) -> tuple[int, list[tuple[Spans, int]]]:
    """A global index to count from, and each dimension's runs and step in the global index."""
    if region is not None:
        held = tuple(sum(length for _, length in spans) for spans in region.spans)
        inside = len(region.spans) == len(region.global_shape) and all(
            0 <= start <= start + length <= size or length == 0
            for size, spans in zip(region.global_shape, region.spans, strict=True)
            for start, length in spans
        )
        if inside and held == tuple(shape):
            return 0, list(zip(region.spans, _steps(region.global_shape), strict=True))
        if not (inside and held == (math.prod(shape),) and len(region.spans[0]) == 1):
            raise InputError(f"a tensor of shape {list(shape)} does not fit {region}")
    whole = [(((0, size),), step) for size, step in zip(shape, _steps(shape), strict=True)]
    return (0 if region is None else region.spans[0][0][0]), list(whole)


def _steps(shape: tuple[int, ...]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def boxes(shape: tuple[int, ...], strides: tuple[int, ...], region: Region | None) -> list[Box]:
    """Split a tensor into as few boxes as its strides and region allow, nearly always one."""
    if 0 in shape:
        return []
    first, dims = placed(shape, region)
    choices = [_runs(*dim, stride) for dim, stride in zip(dims, strides, strict=True)]
    return [
        Box(
            sum(part.offset for part in parts),
            first + sum(part.first for part in parts),
            _joined([axis for part in parts for axis in part.axes]),
        )
        for parts in itertools.product(*choices)
    ]


def _runs(spans: Spans, step: int, stride: int) -> list[Box]:
    """One dimension's runs. Equal runs at equal distances, as in a strided shard, are one box."""
    found, position, at = [], 0, 0
    spans = tuple(span for span in spans if span[1])
    while at < len(spans):
        start, length = spans[at]
        gap = spans[at + 1][0] - start if at + 1 < len(spans) else 0
        count = 1
        while at + count < len(spans) and spans[at + count] == (start + count * gap, length):
            count += 1
        axes = (Axis(count, length * stride, gap * step), Axis(length, stride, step))
        found.append(Box(position * stride, start * step, axes))
        position += count * length
        at += count
    return found


def _joined(axes: list[Axis]) -> tuple[Axis, ...]:
    joined: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if joined and joined[-1][1:] == (axis.size * axis.stride, axis.size * axis.step):
            axis = axis._replace(size=joined.pop().size * axis.size)
        joined.append(axis)
    if not joined or joined[-1].step != 1:
        joined.append(Axis(1, 1, 1))
    return tuple(joined)


def inverse(scale: float | Tensor, device: torch.device) -> Tensor:
    """1 / scale as GradScaler rounds it, with no wait for the device that holds it."""
    if not isinstance(scale, Tensor) or scale.is_cpu:
        scale = torch.full((), float(scale), dtype=torch.float64, device=device)
    return scale.detach().reshape(()).to(device).double().reciprocal().float()


@functools.lru_cache(maxsize=16)
def host_inverse(scale: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.float32(1 / np.float64(scale)))


def byte_table(dtype: torch.dtype) -> list[int]:
    """The float32 bits that each value of a one-byte dtype stands for."""
    raw = torch.arange(256, dtype=torch.uint8, device="cpu")
    values = (raw != 0 if dtype is torch.bool else raw.view(dtype)).float()
    bits = values.view(torch.int32).long() & 0xFFFFFFFF
    return torch.where(values.isnan(), raw.long() | 0x7FC00000, bits).tolist()
