"""Rules about the size of an optimizer's steps: its clipping, groups, state and updates."""

import math
from collections.abc import Iterator
from itertools import pairwise, takewhile
from statistics import median

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import NOT_LEARNING, about, facts, lasting, needs_setup
from distprobe.analysis.diagnose.wording import likewise, over_steps, over_tensors
from distprobe.format.wording import numbered, some

_STEPS = 3


def _never_unscaled(context: RuleContext) -> Iterator[Finding]:
    # A step that the scaler skips keeps its scale too, but its gradients are not finite.
    sound = context.run.sql("SELECT step FROM captured_steps WHERE sound AND loss_scale > 1")
    steps = set(sound["step"].to_pylist())
    updates = [u for u in facts(context, "update") if u["plain"] and u["step"] in steps]
    for rows in lasting(updates, lambda update: update["still_scaled"], _STEPS):
        tensor = {"kind": "grad", "name": rows[0]["name"]}
        yield about(
            rows,
            tensor,
            "error",
            "the optimizer steps on gradients that are still multiplied by the loss scale",
            causes=("optimizer.step() is called where scaler.step(optimizer) is needed",),
            query=over_steps(rows[0] | tensor, "loss_scale, l2"),
        )


def _clipped_in_vain(context: RuleContext) -> Iterator[Finding]:
    updates = [update for update in facts(context, "update") if update["optimizers"] == 1]
    later = [update for update in updates if update["step"] > updates[0]["step"]]
    for rows in lasting(later, lambda u: u.get("clipped_early") and not u["clipped"], _STEPS):
        tensor = {"kind": "grad", "name": rows[0]["name"], "step": updates[0]["step"]}
        yield about(
            rows,
            tensor,
            "warning",
            "clip_grad_norm_ has no effect: it is called before backward or after the step",
            "no call falls between a backward pass and the step that applies it",
            causes=("clip after backward, and before optimizer.step()",),
            query=over_steps(tensor, "l2"),
        )


def _clipping(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    yield from _clipped_in_vain(context)
    if not {"grad", "unclipped_grad"} <= context.kinds:
        return
    steps = context.rows("setup/clipping")
    cut = [row for row in steps if row["applied"] < limits["share"] * row["unclipped"]]
    if len(cut) < max(_STEPS, 0.75 * len(steps)):
        yield from _never_unscaled(context)
        return
    first, scale = cut[0], cut[0]["loss_scale"] or 1
    ratio, norm = first["applied"] / first["unclipped"], first["applied"] * scale
    seen = f"their norm is {first['unclipped']:.3g} after backward, then {first['applied']:.3g}"
    if scale > 1 and all(
        math.isclose(r["applied"] * (r["loss_scale"] or 1), r["unclipped"], rel_tol=0.01)
        for r in cut
    ):
        severity, message = "error", "the gradients are divided by the loss scale twice"
        cause = "the job unscales them itself, and the scaler does so again"
    elif scale > 1 and first["applied"] < 0.01 and norm <= 100:
        severity = "error"
        message = (
            f"the gradients are clipped before they are unscaled, so they are {1 / ratio:,.0f} "
            "times too small"
        )
        seen += f", which is {norm:.3g} over the loss scale of {scale:g}"
        cause = "call scaler.unscale_(optimizer) before clip_grad_norm_"
    elif first["applied"] < 0.01:
        severity = "warning"
        message = f"clipping leaves only {ratio:.2g} of the gradients, step after step"
        cause = "the clipping threshold is far too low"
    else:
        return
    yield finding(
        first,
        severity,
        message,
        seen,
        f"they shrink so in {len(cut)} of {len(steps)} captured steps",
        ranks=[record.rank for record in context.coverage[-1].records] if context.coverage else (),
        causes=(cause,),
        query=over_tensors(first, "loss_scale, l2"),
    )


def _twice(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    optimizers = facts(context, "optimizer")
    for key, severity, where in (
        ("twice", "error", "is in the optimizer twice"),
        ("shared", "warning", "is in two optimizers"),
    ):
        if rows := [fact for fact in optimizers if fact[key]]:
            names = rows[0][key]
            tensor = {"kind": "update", "name": names[0]}
            yield about(
                rows,
                tensor,
                severity,
                f"{names[0]} {where}, so each of its gradients is applied twice",
                f"likewise {some(names[1:])}" if names[1:] else "",
                query=over_tensors(rows[0] | tensor, "lr, rms"),
            )


def _rebuilt(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    # One new optimizer is a new phase of training.
    for rows in lasting(facts(context, "rebuilt"), bool, 2):
        tensor = {"kind": "optimizer_state"}
        yield about(
            rows,
            tensor,
            "warning",
            f"the {rows[0]['type']} optimizer is built again and again, and loses its moments",
            f"a new one takes the same parameters at {numbered('step', (r['step'] for r in rows))}",
            query=over_steps(rows[0] | tensor, "slot, rms"),
        )


def _decay(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if rows := [fact for fact in facts(context, "optimizer") if fact.get("decayed")]:
        names = rows[0]["decayed"]
        tensor = {"kind": "update", "name": names[0]}
        yield about(
            rows,
            tensor,
            "warning",
            f"{names[0]} gets weight decay, though no_weight_decay() exempts it",
            f"likewise {some(names[1:])}" if names[1:] else "",
            query=over_tensors(rows[0] | tensor, "lr, rms"),
        )


def _tiny(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("setup/tiny_updates") if "update" in context.kinds else []
    # Layer-wise decay shrinks the updates little by little, and leaves no gap between them.
    gaps = [n + 1 for n, (a, b) in enumerate(pairwise(rows)) if b["size"] > 100 * a["size"]]
    if not gaps:
        return
    slow, others = rows[: gaps[-1]], rows[gaps[-1] :]
    size, share = (median(row[key] for row in others) for key in ("size", "share"))
    slow = [
        row
        for row in slow
        if row["size"] < limits["ratio"] * size and row["share"] < limits["ratio"] * share
    ]
    if not slow or not any(row["size"] for row in slow):
        return
    first = min(slow, key=lambda row: (row["first_rank"], row["seq"]))
    levels = zip(*(row["name"].split(".") for row in rows[: gaps[-1]]), strict=False)
    block = ".".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, levels))
    if not block or any(row["name"].startswith(f"{block}.") for row in others):
        # Under SGD an update is as small as its gradient. Some matrices of a sound block have
        # faint ones, as the queries and keys do while attention is still even.
        gain = median(row["gain"] for row in others)
        if block and gain / 100 < first["gain"] < 100 * gain:
            return
        block = first["name"]
    usual = median(row["lr"] for row in others)
    by_rate = first["lr"] < 0.01 * usual
    yield finding(
        first,
        "warning",
        f"{block} hardly trains: its updates are {median(row['size'] for row in slow) / size:.1g} "
        "of the other weights'",
        f"a step moves {first['name']} by {first['share']:.1g} of its size, others by {share:.1g}",
        f"its learning rate is {first['lr']:.3g}, and theirs {usual:.3g}",
        likewise([first, *slow]),
        causes=("its parameter group has the wrong learning rate",) if by_rate else (),
        query=over_tensors(first, "lr, rms"),
    )


BAD_CLIPPING = Rule(
    "bad_clipping",
    _clipping,
    needs=("grads", "unclipped_grads"),
    causes=(),
    explains=(*NOT_LEARNING, "bad_reduction", "non_finite"),
    limits={"share": 0.01},
)
STEPPED_TWICE = Rule(
    "stepped_twice",
    _twice,
    needs=needs_setup,
    causes=("a tied or shared weight is listed by each module that holds it",),
    explains=SYMPTOMS,
)
TINY_UPDATES = Rule(
    "tiny_updates",
    _tiny,
    needs=("updates", "params", "grads"),
    causes=("its gradient is scaled down on the way, or lies far under the optimizer's eps",),
    explains=("vanishing", "not_updated"),
    limits={"ratio": 0.0005},
)
WRONG_DECAY = Rule(
    "wrong_decay",
    _decay,
    needs=needs_setup,
    causes=("the groups were built from a wrapper, which hides that method or adds a prefix",),
)
OPTIMIZER_REBUILT = Rule(
    "optimizer_rebuilt",
    _rebuilt,
    needs=needs_setup,
    causes=("the optimizer is made inside the loop over steps or epochs",),
    explains=SYMPTOMS,
)
