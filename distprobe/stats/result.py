"""The statistics of one tensor, as Python values."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from distprobe.format.errors import InputError
from distprobe.stats import accumulator, hashes
from distprobe.stats.options import StatsOptions


@dataclass(frozen=True)
class TensorStats:
    """The statistics columns of a row.

    `min` to `l2` are over finite values, and None if there are none. What was turned off is None.
    """

    numel: int
    n_nan: int
    n_inf: int
    n_zero: int
    n_neg: int
    min: float | None
    max: float | None
    abs_max: float | None
    mean: float | None
    abs_mean: float | None
    std: float | None
    rms: float | None
    l2: float | None
    hist_exp: list[int] | None
    hist_count: list[int] | None
    bounds: list[float] | None
    bound_counts: list[int] | None
    fingerprint: str
    sketch: list[float] | None = field(repr=False)


def from_accumulator(values: np.ndarray, options: StatsOptions) -> TensorStats:
    """What `columns.from_accumulators` gives for one accumulator, at a tenth of its cost."""
    start, end = accumulator.sketch_start(options), accumulator.bins_start(options)
    head = values[:start].tolist()
    numel, n_nan, n_inf, n_zero, n_neg, low_half, high_half = map(int, head[: accumulator.MIN])
    low, high, exponent, total, abs_total, m2, *above = head[accumulator.MIN :]
    unit, finite = 2.0**exponent, numel - n_nan - n_inf
    moments: tuple = (None,) * 8
    if finite:
        squares = max(m2 + total * (total / finite), 0.0)
        if low == high:
            mean, abs_mean, std, rms = low + 0.0, abs(low), 0.0, abs(low)
        else:
            mean, abs_mean = total / finite * unit, abs_total / finite * unit
            std, rms = math.sqrt(max(m2, 0.0) / finite) * unit, math.sqrt(squares / finite) * unit
        extremes = low + 0.0, high + 0.0, max(abs(low), abs(high))
        moments = (*extremes, mean, abs_mean, std, rms, math.sqrt(squares) * unit)
    hist_exp = hist_count = bounds = bound_counts = sketch = None
    if options.histogram:
        bins = values[end:]
        (used,) = bins.nonzero()
        lowest = (
            accumulator.NARROW_LOWEST
            if len(bins) == accumulator.NARROW_BINS
            else accumulator.WIDE_LOWEST
        )
        hist_exp, hist_count = (used + lowest).tolist(), bins[used].astype(np.int64).tolist()
    if options.bounds:
        bounds = list(options.bounds)
        bound_counts = [
            int(a - b) for a, b in zip([numel - n_nan, *above], [*above, 0], strict=True)
        ]
    if options.sketch:
        sketch = _as_float32(values[start:end], unit)
    fingerprint = (low_half + (high_half << 32) + numel * hashes.GOLDEN) & hashes.MASK_64
    rest = hist_exp, hist_count, bounds, bound_counts, f"{fingerprint:016x}", sketch
    fields: tuple = (numel, n_nan, n_inf, n_zero, n_neg, *moments, *rest)
    return TensorStats(*fields)


def _as_float32(values: np.ndarray, unit: float = 1.0) -> list[float]:
    with np.errstate(over="ignore", under="ignore"):
        return (values * unit).astype(np.float32).tolist()


def combine(parts: Sequence[TensorStats]) -> TensorStats:
    """The statistics of a tensor, from those of disjoint pieces measured with their regions."""
    if len({(p.hist_exp is None, tuple(p.bounds or ()), len(p.sketch or ())) for p in parts}) != 1:
        raise InputError("expected one or more pieces, all measured with the same options")
    first = parts[0]
    counts = [
        sum(getattr(part, name) for part in parts)
        for name in ("numel", "n_nan", "n_inf", "n_zero", "n_neg")
    ]
    hist_exp = hist_count = bound_counts = sketch = None
    if first.hist_exp is not None:
        bins: Counter[int] = Counter()
        for part in parts:
            bins.update(dict(zip(part.hist_exp or (), part.hist_count or (), strict=True)))
        hist_exp = sorted(bins)
        hist_count = [bins[exponent] for exponent in hist_exp]
    if first.bounds:
        bound_counts = np.array([part.bound_counts for part in parts]).sum(0).tolist()
    if first.sketch:
        with np.errstate(invalid="ignore"):
            total = np.array([part.sketch for part in parts]).sum(0)
        sketch = _as_float32(np.where(np.isnan(total), np.inf, total))
    fingerprint = sum(int(part.fingerprint, 16) for part in parts) & hashes.MASK_64
    rest = hist_exp, hist_count, first.bounds, bound_counts, f"{fingerprint:016x}", sketch
    fields: tuple = (*counts, *_pooled(parts), *rest)
    return TensorStats(*fields)


def _pooled(parts: Sequence[TensorStats]) -> tuple:
    """The fields `min` to `l2` of `TensorStats`, over the finite values of all the parts."""
    rows = [
        (p.numel - p.n_nan - p.n_inf, p.min, p.max, p.mean, p.abs_mean, p.std)
        for p in parts
        if p.min is not None
    ]
    if not rows:
        return (None,) * 8
    finite, lows, highs, means, abs_means, stds = np.array(rows, np.float64).T
    low, high = float(lows.min()), float(highs.max())
    if low == high:
        mean, abs_mean, std = low, abs(low), 0.0
    else:
        share = finite / finite.sum()
        mean, abs_mean = math.fsum(share * means), math.fsum(share * abs_means)
        root = np.sqrt(share)
        std = math.hypot(*(root * stds), *(root * means - root * mean))
    rms = math.hypot(mean, std)
    abs_max = max(abs(low), abs(high))
    return low, high, abs_max, mean, abs_mean, std, rms, rms * math.sqrt(finite.sum())
