"""`spike` and `growth`: a tensor against its own history."""

import math
from collections.abc import Iterator

import numpy as np

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.numerics.which_sample import which_sample
from distprobe.analysis.diagnose.wording import likewise, over_steps, tensor
from distprobe.format.wording import count, numbered

# Spikes within so many captured steps of each other are one event.
_AFTERSHOCKS = 3
_LEAST_POINTS = 6
_UPDATE = (
    "Adam's second moments are out of date or were reset: try a lower beta2, or a larger eps",
    "gradients that had been tiny have come back",
)


def _events(rows: list[Row]) -> list[list[Row]]:
    """Group the spikes that follow each other closely, so that each group is reported once."""
    events: list[list[Row]] = []
    for row in rows:
        if not events or row["n_before"] - events[-1][-1]["n_before"] > _AFTERSHOCKS:
            events.append([])
        events[-1].append(row)
    return events


def _spike(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    events = _events(context.rows("numerics/spike", limits))
    if not events:
        return
    # A long run has many small spikes, which must not hide a large one.
    sizes = [min(max(row["top_jump"] for row in event), 10) for event in events]
    first = next(e[0] for e, size in zip(events, sizes, strict=True) if size >= max(sizes) / 2)
    bar = (first["level"] + first["high"]) / 2
    own = first["is_local"] or first["kind"] == "activation"
    ranks = (
        [row["rank"] for row in context.rows("numerics/spike_ranks", first, bar=bar)] if own else []
    )
    sign, measure = (-1, "rms") if first["measure"] == "fall" else (1, first["measure"])
    now, usual, extreme = (math.exp(sign * first[key]) for key in ("level", "usual", "high"))
    now = 0 if now < 1e-299 else now
    others = [event[0]["step"] for event in events if event[0] is not first]
    measure += " over the learning rate" * (first["kind"] == "update")
    sample = which_sample(context, first["step"])
    rms = "rank_rms_max" if first["is_local"] else "rms"
    yield finding(
        first,
        "warning",
        f"{tensor(first)} {'jumps' if sign > 0 else 'falls'} to {now / usual:.3g} times its usual "
        f"size{sample.where(ranks)}",
        f"its {measure} is {now:.3g}; in the {count(first['n'], 'captured step')} before, it was "
        f"about {usual:.3g} and never {'above' if sign > 0 else 'below'} {extreme:.3g}",
        f"it is the first of {first['n_tensors']:,} to spike in this step"
        * (first["n_tensors"] > 1),
        sample.evidence,
        ""
        if own or sample.ranks or first["kind"] == "update"
        else "the local_grads or activations probe would name the rank",
        f"there are more spikes at {numbered('step', others)}" if others else "",
        ranks=ranks or sample.ranks,
        causes=_UPDATE if first["kind"] == "update" else (),
        query=over_steps(first, "rms, abs_max, rank_rms_min, rank_rms_max, worst_rank"),
        statistic={"rms": rms, "abs_max": "abs_max", "fall": "rank_rms_min"}[first["measure"]],
    )


def _climb(row: Row, limits: Limits) -> Row | None:
    """The steps and sizes of the tensor's final rise, or None if it does not end by rising."""
    levels = np.array(row["levels"])
    # A run that has diverged may collapse in its last steps.
    end = int(levels.argmax())
    rise = levels[end] - levels[: end + 1].min()
    if end < 0.75 * (len(levels) - 1) or rise <= math.log(limits["factor"]):
        return None
    start = int(np.flatnonzero(levels[: end + 1] <= levels[end] - 0.92 * rise)[-1])
    return row | {
        "step": row["steps"][start],
        "attempt": row["attempts"][start],
        "last_step": row["steps"][end],
        "steps": row["steps"][start : end + 1],
        "levels": levels[start : end + 1].clip(-700, 700),
        "rise": rise,
    }


def _is_unbounded(climb: Row, limits: Limits) -> bool:
    """True if the rise does not level off.

    A tensor that starts near zero also grows by a large factor, but ever more slowly, and only to
    an rms of about 1.
    """
    levels, size = climb["levels"], math.exp(climb["levels"][-1])
    # One jump is a spike, even if the tensor stays up.
    if len(levels) < _LEAST_POINTS or np.diff(levels).max() >= (levels[-1] - levels[0]) / 2:
        return False
    # By step, since `monitor` captures at growing intervals, where any steady rise looks steep.
    steps = climb["steps"]
    ends = np.interp(np.linspace(steps[0], steps[-1], 5), steps, levels)
    # Each quarter's share of the rise, which is a quarter if it is exponential.
    shares = np.diff(ends) / (levels[-1] - levels[0])
    large = size > limits["size"] ** 2 and shares.min() > 0.02
    keeps_pace = size > limits["size"] and shares.min() > 0.05 and shares[-1] > 0.15
    long = len(levels) >= 16 or climb["rise"] > math.log(3 * limits["factor"])
    # Adam turns a gradient that is only noise, such as a key bias's, into a walk away from zero.
    exponential = long and size > 0.01 and shares.min() > 0.17 and climb["kind"] != "grad"
    return bool(large or keeps_pace or exponential)


def _falling_error(context: RuleContext) -> float | None:
    """The size of a regression's error at its first step, if it has fallen since."""
    return context.rows("numerics/first_error")[0]["error"]


def _growth(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    climbs = [
        climb for row in context.rows("numerics/growth", limits) if (climb := _climb(row, limits))
    ]
    unbounded = [climb for climb in climbs if _is_unbounded(climb, limits)]
    if unbounded and (error := _falling_error(context)):
        # An output has to grow as far as the targets of a regression.
        unbounded = [
            c
            for c in unbounded
            if c["kind"] != "activation" or c["levels"][-1] > math.log(2 * error)
        ]
    if not unbounded:
        return
    # It begins in the first tensor that went about as far, whatever the shape of its rise.
    clear = unbounded[0]
    first = next(
        climb
        for climb in climbs
        if climb["kind"] == clear["kind"] and climb["rise"] >= 0.75 * clear["rise"]
        if climb["levels"][-1] >= clear["levels"][-1] - 0.5
    )
    low, high = np.exp(first["levels"][[0, -1]]).tolist()
    yield finding(
        first,
        "warning",
        f"{tensor(first)} grows {high / low:.3g}-fold by step {first['last_step']}, and does not "
        "level off",
        f"its rms goes from {low:.3g} to {high:.3g}",
        likewise([first, *unbounded]),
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
    explains=("vanishing", "no_gradient", "not_updated", "growth"),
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
