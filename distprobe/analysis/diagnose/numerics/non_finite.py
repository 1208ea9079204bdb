"""`non_finite`: where the first NaN or Inf came from."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.numerics.first_operator import (
    capture_command,
    first_operators,
    with_operators,
)
from distprobe.analysis.diagnose.numerics.which_sample import which_sample
from distprobe.analysis.diagnose.wording import tensor
from distprobe.format.wording import count, numbered

_WEIGHTS = ("an update before this step made it", "it was loaded or initialised that way")
_FORWARD = (
    "this module, or one before it that is not captured, overflows, divides by zero, takes the log "
    "or root of a negative number, or has a softmax row that is all masked",
    "a bad sample in the batch, or a faulty device",
)
_BACKWARD = (
    "an infinite derivative next to this tensor: sqrt, norm or log at 0, or the unused branch of "
    "torch.where",
    "a custom backward, or a faulty device",
)
_PIPED = ("the pipeline stage before this one made it, after its last captured module",)
_CAUSES = {
    "input": ("a corrupt sample", "preprocessing that divides by zero or overflows"),
    "activation": _FORWARD,
    "logged": (
        "a mean over no elements, as when every label is ignored",
        "the log of 0",
        *_FORWARD,
    ),
    **dict.fromkeys(("param", "buffer", "saved_param"), _WEIGHTS),
    **dict.fromkeys(
        ("update", "optimizer_state"),
        ("Adam's eps is 0, or rounds to 0 in float16", "the learning rate is not finite"),
    ),
}


def _stuck_from(context: RuleContext, limits: Limits) -> int | None:
    """The step from which every step overflowed, if lowering the loss scale did not help."""
    steps = context.run.sql(
        "FROM captured_steps WHERE has_gradients AND loss_scale IS NOT NULL ORDER BY step DESC"
    ).to_pylist()
    streak = list(takewhile(lambda step: not step["sound"], steps))
    if len(streak) < 2:
        return None
    worked = steps[len(streak)]["loss_scale"] if len(streak) < len(steps) else 0
    lowest = streak[0]["loss_scale"]
    stuck = lowest <= 1 or lowest * limits["scale_drop"] <= worked
    return streak[-1]["step"] if stuck else None


def _before_reduction(context: RuleContext, first: Row) -> list[int]:
    """The ranks whose own backward pass was non-finite, unless that is so on all of them."""
    if not (first["is_reduced_grad"] and context.has_shards):
        return []
    return [row["rank"] for row in context.rows("numerics/own_backward", first)]


def _evidence(context: RuleContext, first: Row, later: list[Row], own: list[int]) -> Iterator[str]:
    counts = [
        f"{first[key]:,} {word}" for key, word in (("n_nan", "NaN"), ("n_inf", "Inf")) if first[key]
    ]
    call = f", in call {first['call']} of the step" if first["call"] else ""
    yield f"{' and '.join(counts)} among {count(first['numel'], 'value')}{call}"
    (earlier,) = context.rows("numerics/last_finite", first, has_shards=context.has_shards)
    if before := earlier["before"]:
        yield f"just before it, {tensor(before)} was finite, with abs_max {before['abs_max']:.3g}"
    previous = earlier["previous_step"]
    if previous is not None and previous < first["step"] - 1:
        yield f"it may have begun earlier: the last step captured before is {previous}"
    if later and later[0]["rank"] is not None:
        ranks = numbered("rank", (row["rank"] for row in later))
        yield f"it reached {ranks} later, first in {tensor(later[0])}"
    if own:
        yield "the reduction spread it from there: the other ranks' own backward passes were finite"
    elif first["is_reduced_grad"] and "local_grad" not in context.kinds:
        yield "reduction and clipping spread it; the local_grads probe would show where it began"
    if first["is_grad"] and first["loss_scale"] is not None:
        yield "this is no ordinary overflow: the loss scaler did not get rid of it"
    if not first["serious"]:
        yield "no gradient or loss of that step is affected"
    elif first["n_tensors"] > 1:
        others = count(first["n_tensors"] - 1, "more tensor")
        yield f"{others} turned non-finite after it, up to step {first['last_step']}"


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if not context.run.sql("SELECT 1 FROM rank_rows WHERE n_nan + n_inf > 0 LIMIT 1"):
        return
    rows = context.rows("numerics/non_finite", stuck=_stuck_from(context, limits))
    if not rows:
        return
    first, key = rows[0], ("kind", "name", "slot", "first_rank", "call")
    makers = _before_reduction(context, first)
    ranks = makers or [row["rank"] for row in rows if all(row[k] == first[k] for k in key)]
    later = [row for row in rows if any(row[k] != first[k] for k in key)]
    piped = first["kind"] == "input" and first["first_rank"] > 0
    table, rank = ("latest_shards", "rank") if context.has_shards else ("latest", "worst_rank")
    own = f" AND rank = {first['rank']}" if context.has_shards else ""
    value, made = "NaN" if first["n_nan"] else "Inf", first_operators(context, first)
    sample = which_sample(context, first["step"], non_finite=first["kind"])
    where = sample.where(ranks)
    found = finding(
        first,
        "error" if first["serious"] else "warning",
        f"first {value} in {tensor(first)}{where}",
        *_evidence(context, first, later, makers),
        sample.evidence if first["serious"] and not first["is_grad"] else "",
        ranks=ranks,
        causes=_PIPED if piped else _CAUSES.get(first["kind"], ()),
        query=f"SELECT {rank}, seq, kind, name, n_nan, n_inf, abs_max FROM {table} WHERE step = "
        f"{first['step']}{own} AND seq BETWEEN {max(0, first['seq'] - 5)} AND {first['seq'] + 5} "
        "ORDER BY seq",
    )
    if made:
        yield with_operators(found, made, first, where)
    else:
        yield replace(found, capture=capture_command(context, first) if first["serious"] else "")


NON_FINITE = Rule(
    "non_finite",
    _find,
    needs=("grads|activations|local_grads|unclipped_grads|activation_grads|params|updates",),
    causes=_BACKWARD,
    explains=(
        *("replica_drift", "unsynced_grads", "bad_reduction", "stale_grads", "wrong_result"),
        *("no_gradient", "not_updated", "missing_rank", *SYMPTOMS),
    ),
    limits={"scale_drop": 32},
)
