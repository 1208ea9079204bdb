"""`lost_gradients` and `uneven_weighting`: micro-batches that count for nothing, or too much."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from statistics import median

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    LOSS,
    NOT_LEARNING,
    about,
    facts,
    grouped,
    lasting,
    needs_setup,
    passes,
)
from distprobe.analysis.diagnose.wording import over_steps

_STEPS = 3


def _factor(
    before: Sequence[float | None] | None, after: Sequence[float | None] | None
) -> float | None:
    """The one factor by which the sampled gradients have changed, if there is one."""
    ratios = [b / a for a, b in zip(before or (), after or (), strict=False) if a and b is not None]
    # So few change alike by chance, unless they are cleared or left as they were.
    if len(ratios) < 3 and not set(ratios) <= {0, 1}:
        return None
    return median(ratios) if ratios and max(ratios) - min(ratios) <= 0.002 * max(ratios) else None


def _between_passes(update: Row) -> list[float | None]:
    """What became of the gradients from the end of each pass to the start of the next.

    SAM moves the weights in between, and an attack differentiates its input. A job that takes each
    pass's gradients away, and combines them itself, applies none as a pass left them.
    """
    own = passes(update)
    if any(each.get("for_inputs") or each["values"] != own[0]["values"] for each in own):
        return []
    if not any(_factor(each["after"], update["applied"]) for each in own):
        return []
    return [_factor(a["after"], b["before"]) for a, b in pairwise(own)]


def _lost(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    updates = [u for u in facts(context, "update") if u["plain"] and u["optimizers"] == 1]
    if not updates:
        return
    tensor = {"kind": "grad", "name": updates[0]["name"]}
    query = over_steps(updates[0] | tensor, "l2, lr")

    def cleared_last(update: Row) -> bool:
        own = passes(update)
        return _factor(own[-1]["after"], update["applied"]) == 0

    for rows in lasting(updates, cleared_last, _STEPS):
        yield about(
            rows,
            tensor,
            "error",
            "the gradients are cleared between backward and the optimizer's step",
            f"{tensor['name']} has a gradient when backward returns, and none at the step",
            causes=("zero_grad is called after backward; call it after the step",),
            query=query,
        )
    several = [update for update in updates if update["passes"] > 1]
    for rows in lasting(several, lambda update: 0 in _between_passes(update), _STEPS):
        n, between = rows[0]["passes"], _between_passes(rows[0])
        own = passes(rows[0])
        kept = f"the last {between[::-1].index(0) + 1}" if between[-1] else "the last"
        if not _factor(own[-1]["after"], rows[0]["applied"]):
            kept = "the first" if _factor(own[0]["after"], rows[0]["applied"]) else "one"
        yield about(
            rows,
            tensor,
            "error",
            f"the update has only {kept} of {n} micro-batches: gradients are cleared in between",
            f"{tensor['name']} has a gradient after one backward pass, and none before the next",
            "no optimizer stepped in between, and the weights did not change",
            query=query,
        )
    # The first step may follow trial passes, such as a search for the batch size.
    dropped = [u for u in several if 0 in _between_passes(u)]
    later = [u for u in dropped if u["step"] > updates[0]["step"]]
    if later and len(dropped) < len(several):
        n = max(n + 1 for n, factor in enumerate(_between_passes(later[0])) if factor == 0)
        yield about(
            later,
            tensor,
            "warning",
            f"the gradients of {n} micro-batches are cleared before any step has applied them",
            f"this step had {later[0]['passes']} backward passes",
            causes=("zero_grad at the start of an epoch drops what the last one left over",),
            query=query,
        )
    shrunk = [u for u in several if any(0 < (f or 0) < 0.95 for f in _between_passes(u))]
    if len(grouped(shrunk, "step")) >= _STEPS:
        least = min(filter(None, _between_passes(shrunk[0])))
        yield about(
            shrunk,
            tensor,
            "warning",
            "the gradients are scaled down between micro-batches, so the earlier ones count less",
            f"they shrink to {least:.3g} of their size between two backward passes",
            causes=("clipping or unscaling after each micro-batch; do it once, before the step",),
            query=query,
        )


def _weighed(update: Row) -> list[Row]:
    """The passes of a cross-entropy, each with the `weight` of one of its labels."""
    own = [p for p in passes(update) if p.get("factor") and p.get("counted") and p["scale"]]
    shares = [p | {"share": p["factor"] / p["scale"]} for p in own]
    weighed = [p | {"weight": p["share"] / (p["counted"] if p["is_mean"] else 1)} for p in shares]
    return weighed if all(p["weight"] > 0 for p in weighed) else []


def _spread(batches: Sequence[Row]) -> float:
    """How far apart the labels' weights lie, if that comes only from their numbers."""
    totals = [each["weight"] * each["counted"] for each in batches]
    if len(batches) < 2 or max(totals) > 1.02 * min(totals):
        return 1.0
    return float(max(b["weight"] for b in batches) / min(b["weight"] for b in batches))


def _off_by_the_ranks(updates: list[Row]) -> Iterator[Finding]:
    """DDP takes the mean over the ranks, so their labels' weights must add up to their number."""
    steps = [
        own
        for own in grouped(updates, "step").values()
        if own[0].get("averaged_over") == len(own) > 1
        and _factor(passes(own[0])[-1]["after"], own[0]["applied"]) not in (len(own), 1 / len(own))
    ]
    totals = [
        sum(p["weight"] * p["counted"] for u in own for p in _weighed(u)) / len(own)
        for own in steps
    ]
    for power, how in ((-1, "divided"), (1, "multiplied")) if len(steps) >= _STEPS else ():
        size = len(steps[0])
        # With as many micro-batches as ranks, it is their number that was left out.
        if power == 1 and steps[0][0]["passes"] == size:
            continue
        if all(math.isclose(total, size**power, rel_tol=0.02) for total in totals):
            yield about(
                steps[0],
                LOSS,
                "warning",
                f"the loss is {how} by the {size} ranks once too often, so the gradient is "
                f"{size**power:.3g} times that of the mean",
                "DDP averages the gradients over the ranks itself",
                causes=("the loss is divided by all ranks' labels, or scaled by the world size",),
            )


def _uneven(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    updates = [update for update in facts(context, "update") if update["optimizers"] == 1]
    steps = [[p for u in own for p in _weighed(u)] for own in grouped(updates, "step").values()]
    if len(steps := [batches for batches in steps if batches]) < _STEPS:
        return
    if (spread := median(map(_spread, steps))) >= limits["factor"]:
        batches = next(each for each in steps if _spread(each) >= limits["factor"])
        counts = [each["counted"] for each in batches]
        where = "micro-batch" if len(grouped(batches, "rank")) < len(batches) else "rank"
        yield about(
            batches,
            LOSS,
            "warning",
            f"each {where} averages over its own labels, so some labels weigh {spread:.1f} times "
            "as much as others",
            f"they have from {min(counts):,} to {max(counts):,} labels in this step",
            causes=("a mean of means; sum the losses, and divide by the whole step's label count",),
        )
    whole = [u for u in updates if u["plain"] and u["passes"] == len(_weighed(u)) > 1]

    def total(update: Row) -> float:
        """The labels' weights add up to 1 in a mean."""
        return sum(each["weight"] * each["counted"] for each in _weighed(update))

    usual = max((update["passes"] for update in whole), default=0)
    means = [u for u in updates if u["plain"] and u["passes"] == len(_weighed(u))]
    if short := [
        u
        for u in means
        if u["passes"] < usual
        and math.isclose(total(u), u["passes"] / usual, rel_tol=0.02)
        and _factor(passes(u)[-1]["after"], u["applied"]) == 1
    ]:
        yield about(
            short,
            LOSS,
            "warning",
            f"this step has {short[0]['passes']} micro-batches but its loss is divided by {usual}, "
            f"so its gradient is {total(short[0]):.2g} times that of the mean",
            causes=("an epoch's last step is short; divide by its own number of micro-batches",),
        )
    yield from _off_by_the_ranks(means)
    for power, how in ((1, "is not divided by"), (-1, "is divided twice by")):

        def is_off(update: Row, power: int = power) -> bool:
            n, last = update["passes"], passes(update)[-1]
            # The job may divide the gradients itself, and two passes are often two objectives.
            mended = math.isclose(
                _factor(last["after"], update["applied"]) or 0, n**-power, rel_tol=0.02
            )
            return not mended and n > 2 and math.isclose(total(update), n**power, rel_tol=0.02)

        for rows in lasting(whole, is_off, _STEPS):
            yield about(
                rows,
                LOSS,
                "warning",
                f"the loss {how} the {rows[0]['passes']} accumulation steps, so the gradient is "
                f"{total(rows[0]):.3g} times that of the mean",
                f"the weights of a step's labels add up to {total(rows[0]):.3g}",
                causes=("the job and its trainer both divide the loss, or neither does",),
            )


LOST_GRADIENTS = Rule(
    "lost_gradients",
    _lost,
    needs=needs_setup,
    causes=("zero_grad is called for each micro-batch, and not once for each step",),
    explains=(*NOT_LEARNING, "bad_reduction", "uneven_weighting"),
)
UNEVEN_WEIGHTING = Rule(
    "uneven_weighting",
    _uneven,
    needs=needs_setup,
    causes=(),
    explains=SYMPTOMS,
    limits={"factor": 1.5},
)
