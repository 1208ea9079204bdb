"""What a row should hold, from float64 NumPy and from docs/hashes.md, with no code of distprobe."""

import dataclasses
import math
import os
import struct
from collections import Counter

import numpy as np
import pytest
import torch

DEVICE = os.environ.get("DISTPROBE_TEST_DEVICE", "cpu")
FLOAT8 = [
    getattr(torch, f"float8_{n}") for n in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]
WIDE = [torch.float64, torch.int64, torch.int32, torch.uint32, torch.uint64]
SMALL_INTS = [torch.int16, torch.uint16, torch.int8, torch.uint8, torch.bool]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, *FLOAT8, *SMALL_INTS, *WIDE]
GOLDEN, MOD = 0x9E3779B97F4A7C15, 2**64


def mix64(z):
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % MOD
    z = (z ^ z >> 27) * 0x94D049BB133111EB % MOD
    return z ^ z >> 31


def mix32(w):
    w = (w ^ w >> 16) * 0x7FEB352D % 2**32
    return w ^ w >> 15


def key(index):
    return mix64((index // 16 + 1) * GOLDEN % MOD)


def fingerprint(words, indices, wide):
    mix = mix64 if wide else mix32
    terms = (
        mix(word) * (key(i) | 1) * (mix64(i % 16 + 1) | 1) + GOLDEN
        for word, i in zip(words, indices, strict=True)
    )
    return f"{sum(terms) % MOD:016x}"


def sketch(values, indices, size):
    buckets = [[] for _ in range(size)]
    for value, i in zip(values, indices, strict=True):
        if math.isfinite(value):
            bucket = ((key(i) >> 32) * size // 2**32 + i % 16) % size
            buckets[bucket].append(-value if key(i) >> (16 + i % 16) & 1 else value)
    return buckets


def words(tensor):
    flat = tensor.reshape(-1).clone(memory_format=torch.contiguous_format)
    raw = flat.view(torch.uint8).numpy().view(f"u{flat.element_size()}").tolist()
    if flat.dtype in (torch.float32, torch.float64):
        return raw
    if flat.dtype in WIDE:
        return [value % MOD for value in flat.tolist()]
    if flat.dtype is torch.bfloat16:
        return [bits << 16 for bits in raw]

    def word(value, bits):
        if not math.isnan(value):
            return struct.unpack("I", struct.pack("f", value))[0]
        if flat.dtype is torch.float16:
            return (bits >> 15) << 31 | 0x7F800000 | (bits & 0x3FF) << 13
        return 0x7FC00000 | bits

    return [word(*pair) for pair in zip(flat.double().tolist(), raw, strict=True)]


def random_bits(dtype, count, seed=0):
    """Every kind of value that the dtype has, NaNs with payloads included."""
    raw = np.random.default_rng(seed).integers(0, 256, max(count, 1) * dtype.itemsize, np.uint8)
    return torch.from_numpy(raw & 1 if dtype is torch.bool else raw).view(dtype)[:count]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@np.errstate(all="ignore")
def assert_true(stats, tensor, indices=None, bounds=(), hashes=True):
    """`stats` describes `tensor`, whose elements have these global indices."""
    tensor = tensor.detach().cpu()
    x = tensor.double().reshape(-1).numpy()
    finite = x[np.isfinite(x)]
    counts = len(x), np.isnan(x).sum(), np.isinf(x).sum(), (x == 0).sum(), (finite < 0).sum()
    assert (stats.numel, stats.n_nan, stats.n_inf, stats.n_zero, stats.n_neg) == counts
    if stats.hist_exp is not None:
        bins = Counter((np.frexp(finite[finite != 0])[1] - 1).tolist())
        assert list(zip(stats.hist_exp, stats.hist_count, strict=True)) == sorted(bins.items())
    if bounds:
        edges = torch.tensor(bounds, dtype=torch.float64 if tensor.itemsize > 4 else torch.float32)
        places = np.searchsorted(edges.double().numpy(), x[~np.isnan(x)], side="left")
        assert stats.bound_counts == np.bincount(places, minlength=len(bounds) + 1).tolist()
        assert stats.bounds == list(bounds)
    unit = 2.0 ** int(np.clip(np.frexp(abs(finite).max(initial=0))[1], -1000, 1000))
    if len(finite):
        assert (stats.min, stats.max, stats.abs_max) == (
            finite.min(),
            finite.max(),
            abs(finite).max(),
        )
        y = finite / unit
        size = float(abs(y).mean()) * unit
        assert stats.mean == pytest.approx(
            float(y.mean()) * unit, rel=1e-9, abs=size * 1e-13 + 1e-322
        )
        assert stats.std == pytest.approx(
            float(y.std()) * unit, rel=1e-8, abs=size * 1e-14 + 1e-322
        )
        rms = math.sqrt((y * y).mean()) * unit
        assert (stats.abs_mean, stats.rms) == pytest.approx((size, rms), rel=1e-9, abs=1e-322)
        assert stats.l2 == pytest.approx(rms * math.sqrt(len(y)), rel=1e-9, abs=1e-320)
    else:
        names = "min", "max", "abs_max", "mean", "abs_mean", "std", "rms", "l2"
        assert [getattr(stats, name) for name in names] == [None] * 8
    if not hashes:
        return
    indices = range(len(x)) if indices is None else indices.reshape(-1).tolist()
    assert stats.fingerprint == fingerprint(words(tensor), indices, tensor.dtype in WIDE)
    buckets = sketch((x / unit).tolist(), indices, len(stats.sketch)) if stats.sketch else []
    for found, terms in zip(stats.sketch or [], buckets, strict=True):
        slack = sum(map(abs, terms)) * 1e-13 * unit + 2e-45
        expected = float(np.float32(math.fsum(terms) * unit))
        assert found == pytest.approx(expected, rel=2e-7, abs=slack) or slack > 1e38


def assert_same(found, expected, sketch_slack=1e-6):
    """Equal but for the rounding of sums."""
    found, expected = dataclasses.asdict(found), dataclasses.asdict(expected)
    size = expected["abs_mean"] or 0
    for name in ("mean", "abs_mean", "std", "rms", "l2"):
        one, other = found.pop(name), expected.pop(name)
        assert one == other or one == pytest.approx(other, rel=1e-9, abs=size * 1e-13), name
    one, other = found.pop("sketch") or [], expected.pop("sketch") or []
    assert found == expected
    largest = max((abs(value) for value in other if math.isfinite(value)), default=0)
    assert one == pytest.approx(other, abs=largest * sketch_slack)


def moved(tensor, device):
    """On the device, with the same strides."""
    if device == "cpu" or tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return tensor.to(device)
    storage = tensor.untyped_storage().to(device=torch.device(device))
    geometry = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype, device=device).set_(storage, *geometry)


def shard(whole, spans):
    """The elements in these (start, length) runs of each dimension, and their flat indices."""
    indices = torch.arange(whole.numel()).view(whole.shape)
    for dim, runs in enumerate(spans):
        held = torch.tensor([i for start, n in runs for i in range(start, start + n)]).long()
        whole, indices = whole.index_select(dim, held), indices.index_select(dim, held)
    return whole, indices


def hard_values():
    """Named tensors on which a careless kernel goes wrong."""
    x = normal(4500)
    spoiled = x.clone()
    spoiled[::7], spoiled[1::7], spoiled[2::7] = math.nan, math.inf, -math.inf
    zeros = torch.tensor([0.0, -0.0]).repeat(20)
    signalling = torch.full((12,), 0x7C01, dtype=torch.int16).view(torch.float16)
    return {
        "near the largest float32": x.clamp(-3.4, 3.4) * 1e38,
        "near the smallest normal": x * 1e-38,
        "subnormal": x * 1e-43,
        "subnormal float16": (x * 1e-6).half(),
        "subnormal bfloat16": (x * 1e-39).bfloat16(),
        "mean 1e4 times the spread": x + 1e4,
        "mean 1e7 times the spread": x - 1e7,
        "large mean and NaNs": spoiled + 1e6,
        "outlier first": torch.cat([torch.tensor([1e30]), x]),
        "mean that cancels": torch.cat([x, -x, torch.tensor([1e-6])]),
        "constant": torch.full((4097,), 0.1),
        "zeros of both signs": zeros,
        "positive": x.abs() + 1,
        "negative": -x.abs() - 1,
        "positive and zeros": torch.cat([x.abs(), zeros]),
        "negative and zeros": torch.cat([-x.abs(), zeros]),
        "many non-finite": spoiled,
        "only NaN": torch.full((40,), math.nan),
        "only infinite": torch.tensor([math.inf, -math.inf]),
        "finite after a block of NaN": torch.cat([torch.full((4000,), math.nan), x[:9] + 5]),
        "a NaN after ordinary blocks": torch.cat([x, x, torch.tensor([math.nan] * 8)]),
        "a signalling NaN in float16": torch.cat([x.half(), signalling]),
        "a subnormal block after ordinary ones": torch.cat([x[:3840] * 1e-18, x * 1e-41]),
        "int64 extremes": torch.tensor([2**63 - 1, -(2**63), 2**53 + 1, 0, -1]),
        "float64 near 1e300": x.double() * 1e300,
        "float64 near its largest": x.double().clamp(-1.7, 1.7) * 1e308,
        "float64 near 1e-300": x.double() * 1e-300,
        "float64 subnormal": x.double() * 1e-315,
        "float64 that grows": x.double() * torch.logspace(-300, 300, len(x), dtype=torch.float64),
        "float64 with a large mean": x.double() + 1e6,
    }


def layouts(x):
    """Named views of 4,800 elements."""
    return {
        "scalar": x[5],
        "empty": x[:0].view(3, 0),
        "offset": x[3:],
        "every third": x[::3],
        "columns": x.view(120, 40)[:, 3:22],
        "whole groups of columns": x.view(120, 40)[:, 3:35],
        "one column": x.view(120, 40)[:, 7:8],
        "transposed": x.view(150, 32).T,
        "heads": x.view(2, 10, 6, 40).transpose(1, 2),
        "channels last": x.view(2, 10, 8, 30).permute(0, 3, 1, 2),
        "six shuffled dimensions": x.view(2, 3, 4, 5, 8, 5).permute(5, 3, 1, 4, 2, 0),
        "expanded rows": x[:70].expand(9, 70),
        "expanded scalar": x[1].expand(5, 300),
        "overlapping": x[:100].unfold(0, 20, 3),
    }
