"""The accumulator: the float64 array that every kernel reduces a tensor to.

It starts with the fixed fields below. Then come the count of values above each bound, the sketch,
and a histogram bin for each exponent. The sums and the sketch are in units of 2**UNIT, so that
float64 tensors cannot overflow them.
"""

import numpy as np

from distprobe.stats.options import StatsOptions

NUMEL, NAN, INF, ZERO, NEG = range(5)
PRINT_LOW, PRINT_HIGH = 5, 6  # the fingerprint, in halves that float64 adds exactly
MIN, MAX, UNIT, SUM, ABS_SUM = range(7, 12)
M2 = 12  # the sum of squared distances from the mean
FIXED = 13

# Narrow dtypes are those that float32 holds exactly. The others are wide.
NARROW_LOWEST, NARROW_BINS = -149, 277
WIDE_LOWEST, WIDE_BINS = -1074, 2098
UNIT_LIMIT = 1000  # keeps 2**UNIT and its inverse normal


def sketch_start(options: StatsOptions) -> int:
    return FIXED + len(options.bounds)


def bins_start(options: StatsOptions) -> int:
    return FIXED + len(options.bounds) + options.sketch


def width(options: StatsOptions, wide: bool) -> int:
    return bins_start(options) + options.histogram * (WIDE_BINS if wide else NARROW_BINS)


def narrowed(wide: np.ndarray, options: StatsOptions) -> np.ndarray:
    """A wide accumulator in the narrow layout, a sixth of its size, if its histogram fits there."""
    start = bins_start(options)
    low = start + NARROW_LOWEST - WIDE_LOWEST
    bins = wide[low : low + NARROW_BINS]
    if not options.histogram or bins.sum() != wide[NUMEL] - wide[NAN] - wide[INF] - wide[ZERO]:
        return wide
    return np.concatenate((wide[:start], bins))


def edges(options: StatsOptions, itemsize: int) -> np.ndarray:
    """The bounds, rounded to float32 unless the elements are wider than that."""
    exact = np.array(options.bounds, np.float64)
    with np.errstate(over="ignore"):
        return exact if itemsize > 4 else exact.astype(np.float32).astype(np.float64)


def merge(accumulators: np.ndarray, options: StatsOptions) -> np.ndarray:
    """Combine the accumulators of a tensor's parts, one in each row, which it overwrites."""
    unit = accumulators[:, UNIT].max()
    shrink = np.exp2(accumulators[:, UNIT] - unit)[:, None]
    accumulators[:, SUM : M2 + 1] *= shrink
    accumulators[:, M2 : M2 + 1] *= shrink
    accumulators[:, sketch_start(options) : bins_start(options)] *= shrink
    whole = accumulators.sum(0)
    whole[MIN], whole[MAX], whole[UNIT] = (
        accumulators[:, MIN].min(),
        accumulators[:, MAX].max(),
        unit,
    )
    finite = accumulators[:, NUMEL] - accumulators[:, NAN] - accumulators[:, INF]
    apart = accumulators[:, SUM] / np.maximum(finite, 1) - whole[SUM] / max(finite.sum(), 1)
    whole[M2] += (finite * apart * apart).sum()
    return whole
