"""`checkpoint_mismatch`: a checkpoint that is not what was in memory."""

from collections.abc import Iterator

from distprobe.analysis.database import literal
from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise
from distprobe.format.wording import count, numbered


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("restarts/checkpoint_mismatch")
    for first in rows[:1]:
        path, names = first["checkpoint"], first["tensors"] or [None]
        message = f"the checkpoint {path} is {first['damage']}"
        evidence = "a file of it cannot be read whole"
        if first["tensors"]:
            message = f"{names[0]} in the checkpoint {path} is not what the ranks held"
            evidence = f"{len(names):,} of its {count(first['n_tensors'], 'tensor')} differ"
        steps = numbered("step", (row["step"] for row in rows[1:]))
        yield finding(
            first | {"kind": "saved_param", "name": names[0], "slot": path},
            "error",
            message,
            evidence,
            likewise([{"name": name} for name in names]),
            f"more checkpoints are wrong, at {steps}" if rows[1:] else "",
            query="SELECT file, tensor, matches_live, unmatched FROM checkpoints "
            f"WHERE checkpoint = {literal(path)} AND matches_live IS NOT true",
        )


def _needs(context: RuleContext) -> list[str]:
    if "saved_param" not in context.kinds:
        return ["Probe.checkpoint"]
    return ["distprobe merge"] if context.run.unchecked_checkpoints() else []


CHECKPOINT_MISMATCH = Rule(
    "checkpoint_mismatch",
    _find,
    needs=_needs,
    causes=(
        "a stale or averaged state dict was saved, or shards were joined in the wrong order",
        "training went on while an asynchronous save was still reading the weights",
        "the file was cut short, or changed after the save",
    ),
    explains=("bad_resume",),
)
