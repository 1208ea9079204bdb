"""`no_gradient` and `not_updated`: trainable parameters that do not learn."""

import re
from collections import defaultdict
from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise, over_steps, over_tensors, tensor
from distprobe.format.wording import count


def _owners(name: str) -> list[str]:
    """The modules that hold `name`, outermost first."""
    return [name[: dot.start()] for dot in re.finditer(r"\.", name)]


def _family(name: str) -> tuple[str, ...] | None:
    """An expert's parameter name without the expert's number, or None for any other name."""
    found = re.fullmatch(r"(.*expert[^.\d]*\.?\D*?)\d+(.*)", name, re.IGNORECASE)
    return found.groups() if found else None


def _is_cut_off(row: Row, limits: Limits) -> bool:
    """True if the parameter has had no gradient, or only zeros, for long enough to report."""
    if not row["n_steps"]:
        return False
    if row["n_alive"]:
        # A parameter that only some batches use has had gaps before.
        return row["n_dead"] == row["n_steps"] >= limits["steps"]
    # A layer that starts at zero holds back the gradients of those before it for a few steps.
    return bool(row["absent"] or row["last_step"] - row["since"] + 1 >= limits["steps"])


def _may_be_idle(name: str, alive: set[str], ran: set[str]) -> bool:
    """True if the parameter may be in a numbered branch that no batch was routed to.

    That takes a sibling, whose name differs only in that number, that did get a gradient.
    """
    owners = _owners(name)
    if not ran.isdisjoint(owners[-1:]):
        return False
    # The branches that could be meant lie below the innermost module that is known to have run.
    start = max((len(owner) for owner in owners if owner in ran), default=0)
    for number in re.finditer(r"\d+", name):
        head, tail = re.escape(name[: number.start()]), re.escape(name[number.end() :])
        if number.start() > start and any(re.fullmatch(rf"{head}\d+{tail}", a) for a in alive):
            return True
    return False


def _no_gradient(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows(
        "training/no_gradient", kind="grad" if "grad" in context.kinds else "unclipped_grad"
    )
    alive = {row["name"] for row in rows if row["n_alive"]}
    working = {row["name"].rpartition(".")[0] for row in rows if not row["n_steps"]}
    used_experts = set(map(_family, alive)) - {None}
    groups = defaultdict(list)
    for row in rows:
        # A bias whose effect a softmax or a normalisation removes has no gradient in theory.
        cancelled = row["ndim"] == 1 and row["name"].rpartition(".")[0] in working
        idle = _family(row["name"]) in used_experts
        if _is_cut_off(row, limits) and not idle and (row["absent"] or not cancelled):
            groups[bool(row["n_alive"])].append(row | {"step": row["since"]})
    outputs = context.run.sql(
        "SELECT DISTINCT name FROM tensor_rows WHERE kind = 'activation' AND numel > 0"
    )
    ran = set(outputs["name"].to_pylist())
    for stopped, cut in groups.items():
        first = cut[0]
        # Otherwise it may be a head that this task does not use.
        in_use = (
            len(cut) >= len(rows) / 2
            or any(
                (not ran or not ran.isdisjoint(_owners(row["name"])))
                # A module that learns may keep a weight for an input that this job does not give.
                and not (row["absent"] and row["name"].rpartition(".")[0] in working)
                # A branch may run and be given no weight, which leaves zeros.
                and not _may_be_idle(row["name"], alive, ran if row["absent"] else set())
                for row in cut[:50]
            )
        )
        rounded = first["may_underflow"] and not first["absent"]
        certain = in_use and not stopped and not rounded and first["n_steps"] > 1
        what = "no gradient" if first["absent"] else "a gradient of all zeros"
        yield finding(
            first,
            "error" if certain else "warning",
            f"{first['name']} is trainable but has {what} "
            + (f"after step {first['last_alive']}" if stopped else "on every step"),
            f"{len(cut):,} of {count(len(rows), 'trainable parameter')}, in "
            f"{count(first['n_steps'], 'captured step')}; this one is nearest the loss",
            likewise(cut),
            query=over_tensors(first, "numel, n_zero, l2"),
        )


def _not_updated(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    has_updates = "update" in context.kinds
    has_values = has_updates or "param" in context.kinds
    rows = context.rows("training/not_updated", limits, has_values=has_values)
    for first in rows[:1]:
        first["kind"] = "update" if has_updates else "grad"
        reason = "no optimizer holds it"
        if not first["unheld"]:
            reason = f"its learning rate is at most {first['lr'] or 0:.3g}"
        yield finding(
            first,
            "error" if first["seen"] and first["lr"] != 0 else "warning",
            f"{first['name']} has a gradient but is not updated"
            + (", since no optimizer holds it" if first["unheld"] else ""),
            f"{reason}; its gradient reaches {first['abs_max']:.3g}",
            f"this holds in {count(first['n_steps'], 'captured step')}, up to the last",
            likewise(rows),
            query=over_tensors(first, "lr, numel, n_zero, l2"),
        )
    for row in [] if rows else context.rows("training/swallowed", limits):
        yield finding(
            row,
            "warning",
            f"{row['lost']:.0%} of the updates to {row['dtype']} weights are lost to rounding",
            f"those weights have a gradient and stay as they were, at a rate of {row['lr']:.3g}",
            f"{tensor(row)} loses most",
            causes=(
                "16-bit weights with no float32 master copy, Kahan sum or stochastic rounding",
                "a learning rate that is far too small",
            ),
            query=over_steps(row, "lr, n_zero / numel AS unchanged, abs_max"),
        )


NO_GRADIENT = Rule(
    "no_gradient",
    _no_gradient,
    needs=("grads|unclipped_grads",),
    causes=(
        "a detach, .data or no_grad between it and the loss",
        "reentrant checkpointing of a block whose inputs need no gradient, as with LoRA on frozen "
        "embeddings; pass use_reentrant=False",
        "the loss does not use it, or every unit after it is dead",
    ),
    explains=("not_updated", "vanishing"),
    limits={"steps": 5},
)
NOT_UPDATED = Rule(
    "not_updated",
    _not_updated,
    needs=("updates|params", "grads"),
    causes=(
        "the optimizer was built before this parameter was replaced, wrapped or moved",
        "it is left out of the optimizer's groups; if that is meant, set requires_grad to False",
    ),
    # zero_grad misses a parameter that the optimizer does not hold.
    explains=("stale_grads", "bad_reduction", "growth"),
    limits={"steps": 3, "share": 0.5},
)
