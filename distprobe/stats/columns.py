"""Turns many accumulators into the Arrow columns of the rows' statistics."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import sliding_window_view

from distprobe.format.schema import STATISTICS
from distprobe.stats import accumulator, hashes
from distprobe.stats.options import StatsOptions

_AT_ONCE = 128  # accumulators: mostly empty bins, which are dropped while they are in the cache


def from_accumulators(
    accumulators: Sequence[np.ndarray], options: StatsOptions
) -> dict[str, pa.Array]:
    rows = len(accumulators)
    columns = {field.name: pa.nulls(rows, field.type) for field in STATISTICS}
    if not rows:
        return columns
    parts = [_unpack(accumulators[at : at + _AT_ONCE], options) for at in range(0, rows, _AT_ONCE)]
    head, n_bins, exponents, bin_counts = map(np.concatenate, zip(*parts, strict=True))
    counts = head[:, : accumulator.MIN].T.astype(np.int64, order="C")
    for name, values in zip(STATISTICS.names[: accumulator.PRINT_LOW], counts, strict=False):
        columns[name] = _array(values)
    columns["fingerprint"] = _fingerprints(counts.view(np.uint64))
    with np.errstate(all="ignore"):
        unit = np.exp2(head[:, accumulator.UNIT])
        columns.update(_moments(head, unit))
        sketch = (head[:, accumulator.sketch_start(options) :] * unit[:, None]).astype(np.float32)
    if options.sketch:
        columns["sketch"] = _even_lists(sketch)
    if options.bounds:
        above = head[:, accumulator.FIXED : accumulator.sketch_start(options)].astype(np.int64)
        numbers = (counts[accumulator.NUMEL] - counts[accumulator.NAN])[:, None]
        columns["bounds"] = _even_lists(np.tile(options.bounds, (rows, 1)))
        columns["bound_counts"] = _even_lists(-np.diff(above, prepend=numbers, append=0))
    if options.histogram:
        offsets = np.append(0, np.cumsum(n_bins))
        columns["hist_exp"] = _lists(offsets, exponents)
        columns["hist_count"] = _lists(offsets, bin_counts)
    return columns


def _unpack(accumulators: Sequence[np.ndarray], options: StatsOptions) -> tuple[np.ndarray, ...]:
    """Split accumulators into their dense heads and their sparse histograms.

    Returns the fields before the bins, each one's number of non-empty bins, and those bins'
    exponents and counts.
    """
    flat = np.concatenate(accumulators)
    widths = np.fromiter(map(len, accumulators), np.int64, len(accumulators))
    starts = np.cumsum(widths) - widths
    heads = sliding_window_view(flat, accumulator.bins_start(options), writeable=True)
    head, heads[starts] = heads[starts], 0
    used = np.flatnonzero(flat != 0)
    n_bins = np.diff(np.searchsorted(used, starts), append=len(used))
    wide = widths == accumulator.width(options, wide=True)
    lowest = np.where(wide, accumulator.WIDE_LOWEST, accumulator.NARROW_LOWEST)
    origin = np.repeat(starts + accumulator.bins_start(options) - lowest, n_bins)
    return head, n_bins, (used - origin).astype(np.int16), flat[used].astype(np.int64)


def _moments(head: np.ndarray, unit: np.ndarray) -> dict[str, pa.Array]:
    finite = head[:, accumulator.NUMEL] - head[:, accumulator.NAN] - head[:, accumulator.INF]
    low, high = head[:, accumulator.MIN] + 0.0, head[:, accumulator.MAX] + 0.0  # no -0.0
    constant = low == high
    total, m2 = head[:, accumulator.SUM], head[:, accumulator.M2]
    squares = np.maximum(m2 + total * (total / finite), 0)
    moments = {
        "min": low,
        "max": high,
        "abs_max": np.maximum(abs(low), abs(high)),
        "mean": np.where(constant, low, total / finite * unit),
        "abs_mean": np.where(constant, abs(low), head[:, accumulator.ABS_SUM] / finite * unit),
        "std": np.where(constant, 0.0, np.sqrt(np.maximum(m2, 0) / finite) * unit),
        "rms": np.where(constant, abs(low), np.sqrt(squares / finite) * unit),
        "l2": np.sqrt(squares) * unit,
    }
    valid = pa.py_buffer(np.packbits(finite > 0, bitorder="little"))
    return {name: _array(values, valid) for name, values in moments.items()}


def _fingerprints(counts: np.ndarray) -> pa.Array:
    words = counts[accumulator.PRINT_LOW] + (counts[accumulator.PRINT_HIGH] << np.uint64(32))
    words += counts[accumulator.NUMEL] * np.uint64(hashes.GOLDEN)
    digits = words.astype(">u8").tobytes().hex().encode()
    offsets = np.arange(0, len(digits) + 1, 16, dtype=np.int32)
    return pa.StringArray.from_buffers(len(words), pa.py_buffer(offsets), pa.py_buffer(digits))


def _array(values: np.ndarray, valid: pa.Buffer | None = None) -> pa.Array:
    # pa.array would import pandas, which takes longer than many a training step.
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [valid, pa.py_buffer(values)])


def _lists(offsets: np.ndarray, values: np.ndarray) -> pa.Array:
    return pa.ListArray.from_arrays(_array(offsets.astype(np.int32)), _array(values))


def _even_lists(values: np.ndarray) -> pa.Array:
    return _lists(np.arange(0, values.size + 1, values.shape[1]), values.ravel())
