"""`spike` and `growth`: a tensor against its own history."""

import math
from collections.abc import Iterator

import numpy as np

from distprobe.analysis.diagnose.case import Case, Limits, Row, Rule, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import (
    count,
    likewise,
    numbered,
    on_ranks,
    over_steps,
    tensor,
)

# Spikes within so many captured steps of each other are one event.
_AFTERSHOCKS = 3
_LEAST_POINTS = 6


def _events(rows: list[Row]) -> list[list[Row]]:
    events: list[list[Row]] = []
    for row in rows:
        if not events or row["n_before"] - events[-1][-1]["n_before"] > _AFTERSHOCKS:
            events.append([])
        events[-1].append(row)
    return events


def _spike(case: Case, limits: Limits) -> Iterator[Finding]:
    events = _events(case.rows("spike", limits))
    if not events:
        return
    # A long run has many small spikes, which must not hide a large one.
    sizes = [min(max(row["top_jump"] for row in event), 10) for event in events]
    first = next(e[0] for e, size in zip(events, sizes, strict=True) if size >= max(sizes) / 2)
    bar = (first["level"] + first["high"]) / 2
    own = first["layout"] == "local" or first["kind"] == "activation"
    ranks = [row["rank"] for row in case.rows("spike_ranks", first, bar=bar)] if own else []
    sign, measure = (-1, "rms") if first["measure"] == "fall" else (1, first["measure"])
    now, usual, extreme = (math.exp(sign * first[key]) for key in ("level", "usual", "high"))
    now = 0 if now < 1e-299 else now
    others = [event[0]["step"] for event in events if event[0] is not first]
    yield finding(
        first,
        "warning",
        f"{tensor(first)} {'jumps' if sign > 0 else 'falls'} to {now / usual:.3g} times its usual "
        f"size{on_ranks(ranks)}",
        f"its {measure} is {now:.3g}; in the {count(first['n'], 'captured step')} before, it was "
        f"about {usual:.3g} and never {'above' if sign > 0 else 'below'} {extreme:.3g}",
        f"it is the first of {first['n_tensors']:,} to spike in this step"
        * (first["n_tensors"] > 1),
        "" if own else "the local_grads or activations probe would name the rank",
        f"there are more spikes at {numbered('step', others)}" if others else "",
        ranks=ranks,
        query=over_steps(first, "rms, abs_max, rank_rms_min, rank_rms_max, worst_rank"),
    )


def _sustained(row: Row, limits: Limits) -> Row | None:
    """The rise in which the tensor's history ends, unless it is of a kind that training has."""
    levels = np.array(row["levels"])
    # A run that has diverged may collapse in its last steps.
    end = int(levels.argmax())
    rise = levels[end] - levels[: end + 1].min()
    if end < 0.75 * (len(levels) - 1) or rise <= math.log(limits["factor"]):
        return None
    start = int(np.flatnonzero(levels[: end + 1] <= levels[end] - 0.97 * rise)[-1])
    climb = levels[start : end + 1]
    if len(climb) < _LEAST_POINTS:
        return None
    quarters = np.diff(np.interp(np.linspace(0, len(climb) - 1, 5), range(len(climb)), climb))
    shares = quarters / quarters.sum()
    # What starts near zero grows by a large factor, but ever more slowly, and ends near 1.
    exponential = shares.min() > 0.05 and shares[-1] > 0.15
    steady = exponential and shares.min() > 0.15 and row["kind"] == "activation"
    size = math.exp(min(levels[end], 700))
    large = shares.min() > 0.02 and size > limits["size"] ** 2
    if not (large or (exponential and size > limits["size"]) or (steady and rise > 4)):
        return None
    return row | {
        "step": row["steps"][start],
        "attempt": row["attempts"][start],
        "last_step": row["steps"][end],
        "sizes": (math.exp(min(levels[start], 700)), size),
    }


def _growth(case: Case, limits: Limits) -> Iterator[Finding]:
    rows = [grown for row in case.rows("growth", limits) if (grown := _sustained(row, limits))]
    for first in rows[:1]:
        low, high = first["sizes"]
        yield finding(
            first,
            "warning",
            f"{tensor(first)} grows {high / low:.3g}-fold by step {first['last_step']}, and does "
            "not level off",
            f"its rms goes from {low:.3g} to {high:.3g}, and rises in each quarter of those steps",
            likewise(rows),
            query=over_steps(first, "rms, abs_max"),
        )


SPIKE = Rule(
    "spike",
    _spike,
    needs=("activations|grads|local_grads|unclipped_grads|activation_grads|inputs",),
    causes=(
        "a bad batch, if it begins in an input or the loss",
        "a faulty device, if it begins inside the model on one rank",
        "a learning rate that is too high, if it is on every rank",
    ),
    limits={"factor": 3, "lone_factor": 30},
)
GROWTH = Rule(
    "growth",
    _growth,
    needs=("activations|params|grads",),
    causes=(
        "a learning rate that is too high, or no weight decay",
        "nothing bounds it: logits with no z-loss or QK norm, a residual stream with no norm",
        "zero_grad is not called, if it is a gradient",
    ),
    explains=("spike", "vanishing", "outlier_rank", "no_gradient"),
    limits={"factor": 10, "size": 3},
)
