"""The fallback kernel, written in torch operators: any device, any tensor, and no host sync."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from distprobe.stats import accumulator, hashes, pieces
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Axis, Piece, Region

# Temporaries come to about 150 bytes for each element of a chunk. Off the CPU, launches cost more.
CPU_CHUNK, DEVICE_CHUNK = 2**15, 2**20

Chunks = Iterator[tuple[Tensor, Tensor]]  # flat values, and their global indices


def chunk_size(tensor: Tensor) -> int:
    return CPU_CHUNK if tensor.is_cpu else DEVICE_CHUNK


def reduce(piece: Piece, options: StatsOptions) -> Tensor:
    """The piece's accumulator, on its device. Its tensor must come from `pieces.readable`."""
    tensor = piece.tensor
    if tensor.device.type == "mps":  # which has no float64
        tensor = tensor.cpu()
    limit = chunk_size(tensor)
    dtype = tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype
    wide = dtype in pieces.WIDE
    inverse = None if piece.scale is None else pieces.inverse(piece.scale, tensor.device)
    if tensor.is_sparse:
        places, stored = _summed(tensor)
        chunks = partial(_sparse_chunks, places, stored, tensor.shape, piece.region, limit)
        absent = tensor.numel() - len(stored)
    else:
        pieces.check_storage(tensor, pieces.reach_of(tensor.shape, tensor.stride()))
        chunks, absent = partial(_dense_chunks, tensor, piece.region, limit), 0
    parts = 2 if tensor.is_complex() else 1

    def decoded() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for values, index in chunks():
            if parts == 2:
                values = torch.view_as_real(values.resolve_conj()).reshape(-1)
                index = torch.stack([2 * index, 2 * index + 1], 1).reshape(-1)
            yield *(_wide if wide else _narrow)(values.resolve_neg(), inverse), index

    out = torch.zeros(accumulator.width(options, wide), dtype=torch.float64, device=tensor.device)
    out[accumulator.NUMEL].fill_(tensor.numel() * parts)
    _accumulate(out, decoded, absent * parts, options, dtype)
    return out


def _accumulate(
    out: Tensor,
    decoded: Callable[[], Iterator[tuple[Tensor, Tensor, Tensor]]],
    zeros: int,
    options: StatsOptions,
    dtype: torch.dtype,
) -> None:
    """Fill `out` in two passes. The first finds the extremes, to scale and centre the sums by."""
    low = out.new_full((), 0.0 if zeros else math.inf)
    high = -low
    for x, _, _ in decoded():
        low = low.minimum(x.nan_to_num(math.inf, math.inf, math.inf).min())
        high = high.maximum(x.nan_to_num(-math.inf, -math.inf, -math.inf).max())
    largest = high.maximum(-low).clamp(min=0)
    unit = _exponent(largest).clamp(-accumulator.UNIT_LIMIT, accumulator.UNIT_LIMIT)
    shrink = ((1023 - unit) << 52).view(torch.float64)
    centre = ((low * shrink + high * shrink) / 2).nan_to_num(0.0)

    edges = accumulator.edges(options, dtype.itemsize).tolist()
    lowest = accumulator.WIDE_LOWEST if dtype in pieces.WIDE else accumulator.NARROW_LOWEST
    above = out[accumulator.FIXED : accumulator.sketch_start(options)]
    sketch = out[accumulator.sketch_start(options) : accumulator.bins_start(options)]
    bins = out[accumulator.bins_start(options) :]
    fingerprint = torch.zeros_like(unit)
    offset, squares = -zeros * centre, zeros * centre * centre
    for x, word, index in decoded():
        finite, zero = x.isfinite(), x.view(torch.int64) << 1 == 0
        counted = finite & ~zero
        out[accumulator.NAN : accumulator.NEG + 1].add_(
            torch.stack([x.isnan(), x.isinf(), zero, counted & x.signbit()]).sum(1)
        )
        small = torch.where(finite, x * shrink, 0.0)
        apart = torch.where(finite, small - centre, 0.0)
        out[accumulator.SUM].add_(small.sum())
        out[accumulator.ABS_SUM].add_(small.abs().sum())
        offset, squares = offset + apart.sum(), squares + (apart * apart).sum()
        if edges:
            above += torch.stack([(x > edge).sum() for edge in edges])
        if options.histogram:
            bins.scatter_add_(0, (_exponent(x) - lowest) * counted, counted.double())
        lane = index & (hashes.LANES - 1)
        key = _mix64(((index >> 4) + 1) * hashes.signed(hashes.GOLDEN))
        fingerprint += (word * (key | 1) * (_mix64(lane + 1) | 1)).sum()
        if options.sketch:
            bucket = ((_shifted(key, 32) * options.sketch >> 32) + lane) % options.sketch
            flip = key >> (hashes.SIGN_BIT + lane) & 1
            sketch.scatter_add_(0, bucket, small * (1 - 2 * flip))
    for at, edge in enumerate(edges):
        above[at].add_(zeros * (edge < 0))
    out[accumulator.ZERO].add_(zeros)
    n_finite = (out[accumulator.NUMEL] - out[accumulator.NAN] - out[accumulator.INF]).clamp(min=1)
    out[accumulator.M2].copy_(squares - offset * offset / n_finite)
    halves = [fingerprint & 0xFFFFFFFF, _shifted(fingerprint, 32)]
    fields = [field.double() for field in (*halves, low, high, unit)]
    out[accumulator.PRINT_LOW : accumulator.UNIT + 1].copy_(torch.stack(fields))


def _narrow(values: Tensor, inverse: Tensor | None) -> tuple[Tensor, Tensor]:
    """For dtypes that fit in float32: the values as float64, and each one's hashed bits."""
    x = values.float()
    bits = x.view(torch.int32).long()
    # Conversions differ in what they do to a NaN's bits.
    if values.dtype is torch.float16:
        raw = values.view(torch.int16).long()
        bits = torch.where(x.isnan(), (raw & 0x8000) << 16 | 0x7F800000 | (raw & 0x3FF) << 13, bits)
    elif values.dtype is torch.bfloat16:
        bits = values.view(torch.int16).long() << 16
    elif values.dtype in pieces.FLOAT8:
        bits = torch.where(x.isnan(), values.view(torch.uint8).long() | 0x7FC00000, bits)
    if inverse is not None:
        kept = x.isnan() | (bits & 0x7FFFFFFF == 0) | (inverse == 1)
        x = torch.where(kept, x, x * inverse)
        bits = torch.where(kept, bits, x.view(torch.int32).long())
    bits = bits & 0xFFFFFFFF
    # From the bits, because set_flush_denormal makes a conversion read subnormals as zero.
    tiny = (bits & 0x7FFFFF).double() * 2.0**-149 * (1 - 2 * (bits >> 31))
    x = torch.where(bits & 0x7F800000 == 0, tiny, x.double())
    word = (bits ^ bits >> 16) * hashes.MIX_32 & 0xFFFFFFFF
    return x, word ^ word >> 15


def _wide(values: Tensor, inverse: Tensor | None) -> tuple[Tensor, Tensor]:
    x = values.double()
    bits = values.view(torch.int64) if values.element_size() == 8 else values.long()
    if inverse is not None:
        kept = x.isnan() | (x.view(torch.int64) << 1 == 0) | (inverse == 1)
        x = torch.where(kept, x, x * inverse)
        bits = torch.where(kept, bits, x.view(torch.int64))
    return x, _mix64(bits)


def _exponent(x: Tensor) -> Tensor:
    """floor(log2(abs(x))) of float64 values, exactly. Zero gives less than any other value."""
    bits = x.view(torch.int64)
    field = bits >> 52 & 0x7FF
    subnormal = ((bits & (2**52 - 1)).double().view(torch.int64) >> 52) - 1074
    return torch.where(field == 0, subnormal, field) - 1023


def _shifted(z: Tensor, by: int) -> Tensor:
    return z >> by & (2 ** (64 - by) - 1)


def _mix64(z: Tensor) -> Tensor:
    z = (z ^ _shifted(z, 30)) * hashes.signed(hashes.MIX_1)
    z = (z ^ _shifted(z, 27)) * hashes.signed(hashes.MIX_2)
    return z ^ _shifted(z, 31)


def _dense_chunks(tensor: Tensor, region: Region | None, limit: int) -> Chunks:
    for box in pieces.boxes(tensor.shape, tensor.stride(), region):
        for offset, first, axes in _cut(*box, limit):
            sizes, strides, _ = zip(*axes, strict=True)
            view = tensor.as_strided(sizes, strides, tensor.storage_offset() + offset)
            index = torch.full((), first, dtype=torch.int64, device=tensor.device)
            for size, _, step in axes:
                index = index[..., None] + torch.arange(size, device=tensor.device) * step
            yield view.reshape(-1), index.reshape(-1)


def _cut(offset: int, index: int, axes: tuple[Axis, ...], limit: int) -> Iterator[pieces.Box]:
    (size, stride, step), inner = axes[0], math.prod(axis.size for axis in axes[1:])
    rows = max(limit // inner, 1)
    for row in range(0, size, rows):
        corner = offset + row * stride, index + row * step
        if inner > limit:
            yield from _cut(*corner, axes[1:], limit)
        else:
            yield pieces.Box(*corner, (Axis(min(rows, size - row), stride, step), *axes[1:]))


def _summed(sparse: Tensor) -> tuple[Tensor, Tensor]:
    """A sparse tensor's distinct indices, and their values, flat."""
    coalesced = sparse.coalesce()
    places, values = coalesced.indices(), coalesced.values()
    if sparse.sparse_dim() == 1 and not sparse.is_coalesced():
        # coalesce adds repeated rows in another order than to_dense, and so rounds differently.
        values = sparse.index_select(0, places[0]).to_dense()
    return places, values.reshape(-1)


def _sparse_chunks(
    places: Tensor, values: Tensor, shape: torch.Size, region: Region | None, limit: int
) -> Chunks:
    first, dims = pieces.placed(shape, region)
    for start in range(0, len(values), limit):
        rest = torch.arange(start, min(start + limit, len(values)), device=values.device)
        index = torch.full_like(rest, first)
        for dim in reversed(range(len(shape))):
            if dim < len(places):
                local = places[dim][rest]
            else:
                local, rest = rest % shape[dim], rest // shape[dim]
            spans, step = dims[dim]
            position = 0
            for begin, length in spans:
                within = (local >= position) & (local < position + length)
                index += within * (local - position + begin) * step
                position += length
        chunk = values[start : start + limit]
        # The dense form is a sum into zeros, which turns -0.0 into 0.0.
        yield chunk + torch.zeros_like(chunk), index
