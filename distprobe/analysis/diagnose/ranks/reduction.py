"""`bad_reduction` and `stale_grads`: a gradient that is not the sum of what backward made."""

from collections.abc import Iterator

import numpy as np

from distprobe.analysis.database import literal, read_sql
from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.ranks.replicas import is_local_sgd
from distprobe.analysis.diagnose.wording import likewise, over_steps, tensor
from distprobe.format.wording import count, numbered

_NEEDS = ("local_grads", "grads|unclipped_grads", "sketch=64", "shards")
# Enough buckets to solve for the weights of a thousand ranks.
_TENSORS_TO_FIT = 48
# How far a fitted weight may be from a round one.
_SLACK = 0.1


def _summed(context: RuleContext) -> bool:
    """Create the table `gradient_sums` if it is not there. False if the run lacks its rows."""
    if context.lacks(_NEEDS):
        return False
    if context.run.sql("FROM duckdb_tables() WHERE table_name = 'gradient_sums'"):
        return True
    buckets = ", ".join(f"coalesce(sum(sketch[{n}] * w), 0)" for n in range(1, 65))
    context.run.sql(read_sql("diagnose/ranks/gradient_sums").replace("{buckets}", buckets))
    return True


def _needs(context: RuleContext) -> list[str]:
    lacking = context.lacks(_NEEDS)
    if lacking or context.run.sql("FROM gradient_sums LIMIT 1"):
        return lacking
    return ["local_grads on every rank"]


def _weights(terms: list[Row], key: str, tolerance: float) -> dict[int, float] | None:
    """The weight with which each rank, or each call, enters the sum; None if no weights fit."""
    totals = {row["name"]: np.array(row["total"]) for row in terms}
    places = {name: place for place, name in enumerate(totals)}
    columns = {value: n for n, value in enumerate(sorted({row[key] for row in terms}))}
    parts = np.zeros((len(totals), len(terms[0]["total"]), len(columns)))
    for row in terms:
        parts[places[row["name"]], :, columns[row[key]]] += row["term"]
    # Each tensor counts alike, whatever its size.
    sizes = np.linalg.norm(parts, axis=(1, 2))[:, None] + 1e-300
    matrix = (parts / sizes[..., None]).reshape(-1, len(columns))
    target = (np.stack([*totals.values()]) / sizes).ravel()
    if len(target) < 2 * len(columns):
        return None
    weights = np.linalg.lstsq(matrix, target, rcond=1e-6)[0]
    fits = np.linalg.norm(matrix @ weights - target) < 2 * tolerance * np.linalg.norm(target)
    return dict(zip(columns, weights.tolist(), strict=True)) if fits else None


def _discards_a_backward(terms: list[Row], tolerance: float) -> bool:
    """True if one of the step's backward calls is left out of the gradient altogether.

    GANs, SAM and gradient penalties do that on purpose.
    """
    weights = list((_weights(terms, "call", tolerance) or {0: 0}).values())
    top = max(weights)
    return 0 < top < 1 + _SLACK and min(map(abs, weights)) < _SLACK * top


def _explain(first: Row, terms: list[Row], tolerance: float) -> tuple[str, str, list[int]]:
    """The severity, what the reduction did, and the ranks to blame."""
    weights = _weights(terms, "dp_rank", tolerance)
    if weights is None:
        return "warning", "is not the sum of the ranks' own gradients", []
    # Weights near zero must not be taken for the usual one, even if most are.
    usual = float(
        np.median([w for w in weights.values() if w >= _SLACK * max(weights.values())] or 1)
    )
    odd = {dp: w / usual for dp, w in weights.items() if abs(w / usual - 1) > _SLACK}
    ranks = [row["rank"] for row in terms if row["dp_rank"] in odd]
    if odd and all(abs(weight) < _SLACK for weight in odd.values()):
        return "error", f"leaves out {numbered('rank', ranks)}", ranks
    if odd:
        return "warning", f"gives {numbered('rank', ranks)} another weight than the rest", ranks
    size = first["dp_size"]
    if abs(usual / size - 1) < _SLACK:
        return "error", f"is the sum over {size} ranks, where it should be their average", []
    if abs(usual * size - 1) < _SLACK:
        return "error", f"is divided by {size} once too often", []
    return "warning", f"is {usual:.3g} times the average of the ranks' own gradients", []


def _bad_reduction(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("ranks/bad_reduction", limits) if _summed(context) else []
    if not rows or is_local_sgd(context):
        return
    first = rows[0]
    names = [row["name"] for row in rows if row["first_rank"] == first["first_rank"]]
    terms = context.rows("ranks/reduction_terms", first, names=names[:_TENSORS_TO_FIT])
    if _discards_a_backward(terms, limits["tolerance"]):
        return
    severity, what, ranks = _explain(first, terms, limits["tolerance"])
    yield finding(
        first,
        severity,
        f"{tensor(first)} {what}",
        f"by their sketches, it is off the sum of the local gradients by {first['error']:.0%}",
        f"gradients are off in {count(first['n_steps'], 'captured step')}",
        likewise(rows),
        "" if first["exact"] else "clipping by value looks the same; unclipped_grads would tell",
        ranks=ranks,
        query="SELECT kind, rank, call, l2, reduce_scale, sketch[1:3] FROM latest_shards "
        f"WHERE step = {first['step']} AND name = {literal(first['name'])} "
        f"AND kind IN ('local_grad', '{first['kind']}') ORDER BY kind, rank, call",
    )


def _stale(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if not _summed(context):
        return
    rows = context.rows("ranks/stale_grads", limits)
    for first in rows[:1]:
        yield finding(
            first,
            "error",
            f"{tensor(first)} still holds that of step {first['step'] - 1}",
            f"this step's backward alone misses it by {first['error_without']:.1%}; with the last "
            f"step's gradient added, by {first['error_with']:.1%}",
            f"this holds in {count(first['n_steps'], 'captured step')}",
            likewise(rows),
            query=over_steps(first, "l2, abs_max"),
        )
    for first in [] if rows else context.rows("ranks/piled_grads", limits):
        yield finding(
            first,
            "error",
            f"{tensor(first)} holds more than this step's backward made",
            f"gradients are {first['ratio']:.2g} times the sum of the local ones",
            "they add up at step 0, and in no captured step after it",
            query=over_steps(first, "l2, abs_max"),
        )


BAD_REDUCTION = Rule(
    "bad_reduction",
    _bad_reduction,
    needs=_needs,
    causes=(
        "a communication hook that drops a rank, or that scales wrongly",
        "a reduction over the wrong process group, or a second one by hand",
        "lossy compression of gradients",
    ),
    explains=SYMPTOMS,
    limits={"tolerance": 0.02},
)
STALE_GRADS = Rule(
    "stale_grads",
    _stale,
    needs=_needs,
    causes=("zero_grad is not called", "zero_grad is called on another optimizer or model"),
    explains=("bad_reduction", *SYMPTOMS),
    limits={"tolerance": 0.02},
)
