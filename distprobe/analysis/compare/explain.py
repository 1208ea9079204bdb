"""Puts into words how two runs differ, and what was left out of their comparison."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from distprobe.analysis.compare.judge import StepVerdict
from distprobe.analysis.compare.measure import Rows
from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.result import INCOMPLETE, POOLED, Difference
from distprobe.analysis.compare.sides import Side
from distprobe.analysis.compare.tolerance import FLOAT32_ROUNDOFF
from distprobe.analysis.msprobe.dump import Dump
from distprobe.format.wording import numbered

_BOUNDED = (
    "without sketches of one size on both sides, distances are lower bounds from statistics, "
    "or guesses from directions"
)
_LATE = (
    "the tolerance is wide, for the rounding of the steps before {step}; "
    "capture step 0 in both runs for a sharp test"
)
_GRADUAL = (
    "the runs drifted apart gradually, as rounding alone makes them do in time; "
    "the early steps say more about whether they compute the same thing"
)
_TRANSPOSED = (
    "the runs store {name} transposed, so such weights are compared only by the statistics that "
    "do not depend on the order of their values"
)
_IGNORED_SCALAR = (
    "the logged value {name} differs from step {step}, and does not count: the tensors agree"
)


def _known(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def _message(row: Rows) -> str:
    if row.absent_a or row.absent_b:
        return f"it has no gradient in {'A' if row.absent_a else 'B'}"
    if row.resized or not (row.same_shape or row.transposed):
        return "its shape differs"
    for word, a, b in (("NaN", row.nan_a, row.nan_b), ("Inf", row.inf_a, row.inf_b)):
        if (a == 0) != (b == 0):
            return f"it holds {word} in {'A' if a else 'B'} only"
        if a != b:
            return f"it holds {a:,} {word} in A and {b:,} in B"
    if row.odd_replicas:
        side = "A" if row.odd_a else "B"
        return f"the ranks' copies of it disagree in {side}; `distprobe diagnose` names the ranks"
    if row.whole_numbers:
        return "it holds other values"
    if row.numel == 1:
        return f"it is {row.mean_a:.9g} in A and {row.mean_b:.9g} in B"
    if (row.rms_a == 0) != (row.rms_b == 0):
        return f"it is all zero in {'A' if row.rms_a == 0 else 'B'}"
    if row.gap > 1e-4 and row.gap > 0.95 * row.distance and row.cosine > 0.99:
        return f"B's is {row.rms_b / row.rms_a:.5g} times A's, in the same direction"
    if row.distance > 0.1 and row.gap < 1e-6 and abs(row.mean_a - row.mean_b) < 1e-6 * row.rms_a:
        if row.cosine > -0.999:
            return "its statistics agree, so it holds the same values in another order"
    if row.transposed:
        return f"it is stored transposed, and differs by at least {row.distance:.2g} of its size"
    least = "at least " if row.bounded else ""
    if not row.distance:
        return "its bits differ" if not row.bounded else "it is not known to be equal"
    return f"it differs by {least}{row.distance:.2g} of its size"


def difference(rows: Rows, index: int, pairs: list[Pair], tolerance: np.ndarray) -> Difference:
    """The row at `index`, as the public `Difference`."""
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


def step_remarks(
    rows: Rows, judged: StepVerdict, pairs: list[Pair], agreed: bool
) -> Iterator[tuple[str, str]]:
    """Notes about one step, each with a key so that the caller reports it only once.

    `agreed` is true if the runs agreed in all earlier steps.
    """
    step = rows.step[0]
    for index in np.flatnonzero(rows.other_rate)[:1]:
        a, b = (f"{lr:.7g}".replace("nan", "none") for lr in (rows.lr_a[index], rows.lr_b[index]))
        name = pairs[rows.id[index]].label
        yield "lr", f"the learning rate differs from step {step}: {a} in A and {b} in B ({name})"
    for index in np.flatnonzero(rows.transposed)[:1]:
        yield "transposed", _TRANSPOSED.format(name=pairs[rows.id[index]].label)
    if (rows.bounded & ~rows.transposed & (judged.status > POOLED)).any():
        yield "bounded", _BOUNDED
    if judged.late:
        yield "late", _LATE.format(step=step)
    if agreed and judged.gradual:
        yield "gradual", _GRADUAL
    if agreed and judged.first is not None:
        data = rows.is_input & (judged.status == POOLED)
        for index in np.flatnonzero(data & (abs(rows.rms_a - rows.rms_b) > 1e-5 * rows.rms))[:1]:
            if rows.whole_numbers[index] or rows.roundoff[index] <= FLOAT32_ROUNDOFF:
                yield "data", f"the batches of step {step} differ too, by their pooled statistics"
    for index in np.flatnonzero(judged.ignored_scalars):
        name = pairs[rows.id[index]].label
        yield f"logged {name}", _IGNORED_SCALAR.format(name=name, step=step)


def left_out(a: Side, b: Side, totals: Counter[int]) -> Iterator[str]:
    """What was not compared. `totals` counts the rows of each status."""
    for letter, own, other in (("A", a, b), ("B", b, a)):
        if steps := own.captured - other.captured or own.attempts.keys() - other.attempts.keys():
            yield f"only {letter} has {numbered('step', steps)}"
        known = {tensor.kind for tensor in other.tensors}
        if kinds := [*dict.fromkeys(t.kind for t in own.tensors if t.kind not in known)]:
            yield f"only {letter} has rows of {', '.join(kinds)}"
        if not isinstance(own.source, Dump) and own.source.merged.behind:
            yield f"for {letter}, {own.source.merged.behind}"
        if not isinstance(own.source, Dump) and (unreadable := own.source.unreadable):
            yield f"{len(unreadable)} of {letter}'s files cannot be read; see `distprobe show`"
    if totals[INCOMPLETE]:
        yield (
            f"{totals[INCOMPLETE]:,} of {totals.total():,} rows lack a rank's piece in one run, "
            "and were not compared"
        )
