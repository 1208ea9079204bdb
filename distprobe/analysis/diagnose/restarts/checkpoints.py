"""`checkpoint_mismatch` and `unchecked_weights`: checkpoints that are wrong, or may be."""

from collections.abc import Iterator

from distprobe.analysis.database import literal
from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise
from distprobe.format.checked_files import GONE, SAVED_AGAIN
from distprobe.format.wording import count, numbered, weights_of_step


def _query(path: str) -> str:
    return (
        "SELECT file, tensor, matches_live, live_name, weights_step, unmatched FROM checkpoints "
        f"WHERE checkpoint = {literal(path)} AND matches_live IS NOT true "
        "AND is_weight IS NOT false"
    )


def _describe(row: Row) -> tuple[str, ...]:
    """The message and the evidence for a save with tensors that differ."""
    path, names = row["checkpoint"], row["tensors"]
    message = f"{names[0]} in the checkpoint {path} is not what the ranks held"
    evidence = [f"{len(names):,} of its {count(row['n_tensors'], 'tensor')} differ"]
    if 0 < row["n_live"] < len(names):
        evidence.append(
            f"tensors that stand for one live tensor, such as {row['live_name']}, are compared "
            "together, so some of these may be sound"
        )
    if steps := row["stale_steps"]:
        stale = " and ".join(map(weights_of_step, steps))
        evidence.append(f"{'some' if row['n_unknown'] else 'those'} are {stale}")
        if row["n_steps"] > 1:
            message = f"the checkpoint {path} holds a mix of steps: {names[0]} is out of date"
        elif not row["n_unknown"]:
            message = f"the checkpoint {path} holds {stale}, not those that the ranks held"
    return message, *evidence


def _find_mismatches(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("restarts/checkpoint_mismatch")
    for first in rows[:1]:
        path, names = first["checkpoint"], first["tensors"] or [None]
        damage = f"the checkpoint {path} is {first['damage']}", "a file of it cannot be read whole"
        steps = numbered("step", (row["step"] for row in rows[1:]))
        yield finding(
            first | {"kind": "saved_param", "name": names[0], "slot": path},
            "error",
            *(_describe(first) if first["tensors"] else damage),
            likewise([{"name": name} for name in names]),
            f"more checkpoints are wrong, at {steps}" if rows[1:] else "",
            query=_query(path),
        )


def _find_unchecked(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("restarts/unchecked_weights", gone=GONE, saved_again=SAVED_AGAIN)
    # Those that wait for a merge have a note of their own.
    waiting = set(context.run.unchecked_checkpoints()) if rows else set()
    rows = [row for row in rows if row["checkpoint"] not in waiting]
    for first in rows[:1]:
        path, names = first["checkpoint"], first["tensors"] or [None]
        which = "the weights"
        if first["tensors"]:
            which = f"{len(names):,} of the {count(first['n_weights'], 'weight')}"
        steps = numbered("step", (row["step"] for row in rows[1:]))
        yield finding(
            first | {"kind": "saved_param", "name": names[0], "slot": path},
            "warning",
            f"{which} in the checkpoint {path} went unchecked",
            f"{names[0]}: {first['reason']}" if first["tensors"] else first["reason"],
            f"more checkpoints have unchecked weights, at {steps}" if rows[1:] else "",
            query=_query(path),
        )


def _needs(context: RuleContext) -> list[str]:
    if "saved_param" not in context.kinds:
        return ["a saved checkpoint"]
    return ["distprobe merge"] if context.run.unchecked_checkpoints() else []


CHECKPOINT_MISMATCH = Rule(
    "checkpoint_mismatch",
    _find_mismatches,
    needs=_needs,
    causes=(
        "a stale state dict was saved, or shards were joined in the wrong order",
        "training went on while an asynchronous save was still reading the weights",
        "the file was cut short, or changed after the save",
    ),
    explains=("bad_resume",),
)
UNCHECKED_WEIGHTS = Rule(
    "unchecked_weights",
    _find_unchecked,
    needs=(),
    causes=(
        "one rank saved a sharded model; call probe.checkpoint(path) on every rank",
        "the weights were averaged, quantised or rearranged on their way to the file",
        "the files of some ZeRO 3 ranks, which each hold a part of every weight, are elsewhere",
    ),
)
