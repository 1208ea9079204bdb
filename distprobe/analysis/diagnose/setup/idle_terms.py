"""The part of `wrong_objective` about terms that are computed, and give no gradient."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Row, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    LOSS,
    about,
    facts,
    first_passes,
    lasting,
    watched,
)


def _detached(firsts: list[Row]) -> Iterator[Finding]:
    for rows in lasting(
        firsts, lambda p: abs(p.get("constant") or 0) > 1e-4 * abs(p.get("loss") or 0), 3
    ):
        # A term that is the same on every step is meant as a constant.
        values = [row["constant"] for row in rows if row["rank"] == rows[0]["rank"]]
        if max(values) - min(values) > 1e-3 * max(map(abs, values)):
            yield about(
                rows,
                LOSS,
                "warning",
                "a term of the loss is cut off from the graph, so it trains nothing",
                f"it is {rows[0]['constant']:.3g} in a loss of {rows[0]['loss']:.3g}, and varies",
                causes=(
                    "it goes through detach, item, .data or torch.tensor, or is computed under "
                    "no_grad or from a frozen model alone",
                    "it is collected inside a block under reentrant checkpointing, as a router's "
                    "loss is; pass use_reentrant=False",
                ),
            )


def _never_added(context: RuleContext, firsts: list[Row]) -> Iterator[Finding]:
    if firsts and (rows := watched(context, facts(context, "unused"))):
        yield about(
            rows,
            LOSS,
            "warning",
            "a term is computed but never joins the loss, so it trains nothing: "
            + rows[0]["terms"][0],
            "it has a graph, and no backward pass of the step reaches it",
            causes=(
                "an auxiliary loss is not added to the loss that is given to backward",
                "the result of the function that attaches it is dropped",
            ),
        )


def _teacher_ignored(context: RuleContext, firsts: list[Row]) -> Iterator[Finding]:
    ignored = (
        first for first in firsts if "teacher" in first and not first.get("labels_by_teacher")
    )
    if rows := watched(context, ignored):
        yield about(
            rows,
            LOSS,
            "warning",
            f"the student learns nothing from its teacher, a {rows[0]['teacher']}: the term that "
            "is added to its cross-entropy has no graph",
            "a model with no gradient predicts the same classes on each step, and no term with a "
            "graph uses its predictions",
            causes=(
                "the distillation term has the teacher's output on both sides, or is detached",
            ),
        )


def _constant(firsts: list[Row]) -> Iterator[Finding]:
    for rows in lasting(firsts, lambda first: first.get("flat_softmax"), 3):
        yield about(
            rows,
            LOSS,
            "warning",
            "a term of the loss is a constant, so it trains nothing: it only adds up a softmax's "
            "probabilities, which always make 1",
            "the softmax gets the same gradient for each of its classes, and that cancels",
            causes=("a sum or mean over the axis of the softmax, where the samples' was meant",),
        )
    for rows in lasting(firsts, lambda first: first.get("with_itself"), 3):
        yield about(
            rows,
            LOSS,
            "warning",
            "a term of the loss compares a tensor with itself, so it is 0 and trains nothing",
            f"both sides of its {rows[0]['with_itself']} are one tensor",
            causes=("the prediction is passed twice, or the target is another name for it",),
        )


def idle_terms(context: RuleContext) -> Iterator[Finding]:
    firsts = first_passes(context)
    yield from list(_teacher_ignored(context, firsts)) or _detached(firsts)
    yield from _never_added(context, firsts)
    yield from _constant(firsts)
