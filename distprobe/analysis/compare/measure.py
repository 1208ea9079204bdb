"""Reads two summaries a few steps at a time, and measures each pair of tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.names import Pair, Tensor
from distprobe.analysis.database import connect, fetch, read_sql
from distprobe.format.errors import ConfigError
from distprobe.format.ranges import Ranges, format_numbers

if TYPE_CHECKING:
    from distprobe.analysis.run import Run

# The columns of measure.sql for one step, as NumPy arrays with NaN for null.
Rows = SimpleNamespace

# Sketch entries read at once from each run: 64 MB.
_BATCH_VALUES = 8_000_000
# Ranks of different pipeline stages count `seq` apart, so between them the order is this.
_PHASES = (
    ("param", "buffer"),
    ("input", "activation"),
    ("logged",),
    ("activation_grad", "local_grad"),
    ("unclipped_grad",),
    ("grad",),
    ("update",),
    ("optimizer_state",),
)


@dataclass(frozen=True)
class Side:
    """One of the two runs, with the attempt that stands for each of its steps."""

    run: "Run"
    attempts: dict[int, int]
    tensors: list[Tensor]
    sketch: int


def read_side(run: "Run", attempt: int | None, steps: Ranges) -> Side:
    """`attempt` of `run`, or else each step's latest."""
    found = run.sql("SELECT DISTINCT attempt, step FROM summary ORDER BY ALL").to_pylist()
    known = {row["attempt"] for row in found}
    if attempt is not None and attempt not in known:
        have = f"it has {format_numbers(known)}" if known else "it has no rows"
        raise ConfigError(f"{run.folder.root} has no rows of attempt {attempt}; {have}")
    attempts = {
        row["step"]: row["attempt"]
        for row in found
        if attempt in (None, row["attempt"]) and row["step"] in steps
    }
    tensors = run.sql(
        "SELECT kind, name, slot, first_rank, min(seq) AS seq FROM summary"
        " WHERE list_contains($attempts::INTEGER[], attempt) GROUP BY ALL ORDER BY 4, 5, 1, 2, 3",
        {"attempts": sorted(set(attempts.values()))},
    ).drop_columns("seq")
    widths = run.sql("SELECT max(len(sketch)) AS n FROM (FROM summary LIMIT 10000)")
    width = widths["n"][0].as_py() or 0
    return Side(run, attempts, [Tensor(**row) for row in tensors.to_pylist()], width)


def _rows(side: Side, steps: list[int]) -> pa.Table:
    attempts = [side.attempts[step] for step in steps]
    params = {"first": steps[0], "last": steps[-1], "steps": steps, "attempts": attempts}
    return side.run.sql(read_sql("compare/side"), params)


def _pairs_table(pairs: list[Pair], staged: bool) -> pa.Table:
    phases = {kind: phase for phase, kinds in enumerate(_PHASES) for kind in kinds}
    return pa.Table.from_pylist(
        [
            {
                **{"id": index, "kind": a.kind, "slot": a.slot},
                **{"name_a": a.name, "stage_a": a.first_rank},
                **{"name_b": b.name, "stage_b": b.first_rank},
                "phase": staged * phases.get(a.kind, len(_PHASES)),
                "stage": staged * a.first_rank * (-1 if a.kind.endswith("grad") else 1),
            }
            for index, (_, a, b) in enumerate(pairs)
        ]
    )


def measure(a: Side, b: Side, pairs: list[Pair], steps: list[int]) -> Iterator[Rows]:
    """Each of `steps` in turn, with its rows in the order of execution."""
    staged_a = len({pair.a.first_rank for pair in pairs}) > 1
    staged_b = len({pair.b.first_rank for pair in pairs}) > 1
    width = max(len(a.tensors), len(b.tensors)) * max(a.sketch, b.sketch, 64)
    size = max(1, _BATCH_VALUES // width)
    with connect() as connection:
        connection.register("pairs", _pairs_table(pairs, staged_a and staged_b))
        for start in range(0, len(steps), size):
            connection.register("a", _rows(a, steps[start : start + size]))
            connection.register("b", _rows(b, steps[start : start + size]))
            order = {"order_of_b": staged_a and not staged_b}
            table = fetch(connection, read_sql("compare/measure"), order)
            columns = {name: table[name].to_numpy() for name in table.column_names}
            edges = np.flatnonzero(np.diff(columns["step"], prepend=-1, append=-1))
            for first, end in pairwise(edges):
                yield Rows(**{name: column[first:end] for name, column in columns.items()})
