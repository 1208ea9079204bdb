"""Puts a difference between two runs into words."""

import math

import numpy as np

from distprobe.analysis.compare.measure import Rows
from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.result import Difference


def _known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _message(row: Rows) -> str:
    if row.absent_a or row.absent_b:
        return f"it has no gradient in {'A' if row.absent_a else 'B'}"
    if row.resized or not row.same_shape:
        return "its shape differs"
    for word, a, b in (("NaN", row.nan_a, row.nan_b), ("Inf", row.inf_a, row.inf_b)):
        if a != b:
            return f"it holds {a:,} {word} in A and {b:,} in B"
    if row.odd_replicas:
        return "the ranks' copies of it disagree in one run; `distprobe diagnose` names the ranks"
    if row.whole_numbers:
        return "it holds other values"
    if row.numel == 1:
        return f"it is {row.mean_a:.9g} in A and {row.mean_b:.9g} in B"
    if (row.rms_a == 0) != (row.rms_b == 0):
        return f"it is all zero in {'A' if row.rms_a == 0 else 'B'}"
    if row.gap > 1e-4 and row.gap > 0.95 * row.distance and not row.bounded:
        return f"it has the same direction in both, and in B {row.rms_b / row.rms_a:.5g} times the size"
    if row.distance > 0.1 and row.gap < 1e-6 and abs(row.mean_a - row.mean_b) < 1e-6 * row.rms_a:
        if row.cosine > -0.999:
            return "its statistics agree, so it holds the same values in another order"
    least = "at least " if row.bounded else ""
    return f"it differs by {least}{row.distance:.2g} of its size"


def difference(rows: Rows, index: int, pairs: list[Pair], tolerance: np.ndarray) -> Difference:
    """One of `rows`, as users get it."""
    row = Rows(**{name: column[index].item() for name, column in vars(rows).items()})
    label, tensor, _ = pairs[row.id]
    return Difference(
        row.step,
        tensor.kind,
        label,
        tensor.slot,
        None if row.resized else row.distance,
        None if row.resized else _known(row.cosine),
        _known(tolerance[index]),
        _message(row),
    )
