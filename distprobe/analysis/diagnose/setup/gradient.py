"""`wrong_gradient`: a gradient that is not that of the loss at the present weights."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import SYMPTOMS, Limits, Row, Rule, RuleContext
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.setup.facts import (
    LOSS,
    about,
    facts,
    first_passes,
    lasting,
    needs_setup,
    passes,
    watched,
)
from distprobe.analysis.diagnose.wording import over_steps


def _stale(context: RuleContext) -> Iterator[Finding]:
    if rows := [first for first in first_passes(context) if "stale" in first]:
        first = rows[0]
        tensor = {"kind": "param", "name": first["stale"]}
        cast = first["stale_by"] == "ToCopy"
        causes = ("the weight is cast, moved or joined once, outside the loop",)
        cached = (
            "one autocast region spans the optimizer's steps, and keeps its cache of cast weights; "
            "enter it for each forward pass, or pass cache_enabled=False",
        )
        yield about(
            rows,
            tensor,
            "error",
            f"the forward pass still uses the {'cast' if cast else 'copy'} of {first['stale']} "
            f"from step {first['stale_since']}, so the updates never reach it",
            "the weight has changed since, and the loss's graph has the same copy as then",
            causes=cached * cast + causes,
            query=over_steps(first | tensor, "fingerprint"),
        )


def _recomputed(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    def differing(fact: Row) -> list[int]:
        gaps = (fact[f"{n}.apart"] or 0 for n in range(len(fact["names"])))
        return [n for n, gap in enumerate(gaps) if gap > limits["recomputed"]]

    if rows := watched(context, filter(differing, facts(context, "recomputed"))):
        first, n = rows[0], differing(rows[0])[0]
        name, kind = first["names"][n], first["types"][n]
        yield about(
            rows,
            {"kind": "activation", "name": name},
            "error" if "Dropout" in kind else "warning",
            f"activation checkpointing recomputes {name} ({kind}) differently from the forward "
            "pass, so the gradient is not that of the loss",
            f"its second output is {first[f'{n}.apart']:.2g} of its norm from the first",
            causes=(
                "dropout draws new masks, with preserve_rng_state=False or a generator of its own",
                "a cache, buffer or flag changes between the forward and the backward pass",
            ),
        )


def _gathered(context: RuleContext) -> Iterator[Finding]:
    def is_spliced(update: Row) -> bool:
        first = passes(update)[0]
        size = first.get("pieces")
        # The loss may be multiplied by the number of ranks, which makes up for it.
        lacking = (
            size and size == update.get("averaged_over") and size not in first["multiplied_by"]
        )
        return bool(lacking and first["own_piece"] == update["rank"] % first["pieces"])

    for rows in lasting(facts(context, "update"), is_spliced, 3):
        if len({row["rank"] for row in rows}) > 1:
            size = rows[0]["averaged_over"]
            yield about(
                rows,
                LOSS,
                "warning",
                "the outputs that are gathered from the other ranks pass no gradient back, so the "
                f"gradient is 1/{size} of that of the loss",
                f"the loss multiplies {size} joined pieces, of which only the rank's own has a "
                "graph, and DDP then averages",
                causes=(
                    "dist.all_gather has no backward; use torch.distributed.nn.all_gather, or "
                    "multiply the loss by the number of ranks",
                ),
            )


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    yield from _stale(context)
    yield from _recomputed(context, limits)
    yield from _gathered(context)


WRONG_GRADIENT = Rule(
    "wrong_gradient",
    _find,
    needs=needs_setup,
    causes=(),
    explains=SYMPTOMS,
    limits={"recomputed": 0.1},
)
