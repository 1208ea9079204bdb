"""What each side of a comparison holds: a run, one attempt of it, or a folder of msprobe's."""

from dataclasses import dataclass, replace

from distprobe.analysis.compare.names import Tensor
from distprobe.analysis.msprobe.dump import Dump, dumped_gradients
from distprobe.analysis.reader import Reader
from distprobe.format.errors import ConfigError
from distprobe.format.ranges import Ranges, format_numbers
from distprobe.format.selection import ALWAYS_ON


@dataclass(frozen=True)
class Side:
    source: Reader | Dump
    # For each step, the attempt whose rows are compared.
    attempts: dict[int, int]
    tensors: list[Tensor]
    # The steps that have rows of a probe.
    captured: set[int]
    sketch: int = 0


def _of_dump(dump: Dump, attempt: int | None, steps: Ranges) -> Side:
    if attempt:
        raise ConfigError(f"{dump.root} is msprobe's and has no attempt {attempt}; give 0 for it")
    attempts = {step: 0 for step in dump.summaries if step in steps}
    names = dict.fromkeys(
        gradient.name
        for _, by_rank in dumped_gradients(dump, attempts)
        for gradients in by_rank.values()
        for gradient in gradients
    )
    return Side(dump, attempts, [Tensor("grad", name) for name in names], set(attempts))


def _of_run(run: Reader, attempt: int | None, steps: Ranges) -> Side:
    found = run.sql(
        f"SELECT attempt, step, bool_or(kind NOT IN {(*ALWAYS_ON, 'operator', 'preflight')})"
        " AS captured FROM summary GROUP BY ALL ORDER BY ALL"
    ).to_pylist()
    known = {row["attempt"] for row in found}
    if attempt is not None and attempt not in known:
        have = f"it has {format_numbers(known)}" if known else "it has no rows"
        raise ConfigError(f"{run.folder.root} has no rows of attempt {attempt}; {have}")
    chosen = {
        row["step"]: row
        for row in found
        if attempt in (None, row["attempt"]) and row["step"] in steps
    }
    attempts = {step: row["attempt"] for step, row in chosen.items()}
    tensors = run.sql(
        "SELECT kind, name, slot, first_rank FROM summary"
        # These kinds measure one run's own rounding and speed.
        " WHERE kind NOT IN ('reference', 'reference_error', 'timing', 'pulse', 'preflight')"
        # Operators are compared in their order, and samples say nothing that the loss does not.
        " AND kind NOT IN ('operator', 'sample')"
        " AND list_contains(?::INTEGER[], attempt) GROUP BY kind, name, slot, first_rank"
        " ORDER BY first_rank, min(seq), kind, name, slot",
        [sorted(set(attempts.values()))],
    )
    widths = run.sql("SELECT max(len(sketch)) FROM (SELECT sketch FROM summary LIMIT 1000)")
    return Side(
        run,
        attempts,
        [Tensor(**row) for row in tensors.to_pylist()],
        {step for step, row in chosen.items() if row["captured"]},
        widths[0][0].as_py() or 0,
    )


def read_side(source: Reader | Dump, attempt: int | None, steps: Ranges) -> Side:
    """The `steps` of `attempt`, or else of each step's latest."""
    if isinstance(source, Dump):
        return _of_dump(source, attempt, steps)
    return _of_run(source, attempt, steps)


def without_stages(side: Side) -> Side:
    """The same side with its pipeline stages dropped, since msprobe's files have none."""
    tensors = dict.fromkeys(tensor._replace(first_rank=0) for tensor in side.tensors)
    return replace(side, tensors=list(tensors))
