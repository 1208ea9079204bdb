"""Reads two summaries a few steps at a time, and measures each pair of tensors."""

from collections.abc import Iterator
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.gradients import as_summaries
from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.sides import Side
from distprobe.analysis.database import Connection, connect, fetch, read_sql
from distprobe.analysis.msprobe.dump import Dump

# The columns of measure.sql for one step, as NumPy arrays with NaN for null.
Rows = SimpleNamespace

# Sketch entries read at once from each run: 64 MB.
_BATCH_VALUES = 8_000_000
# msprobe sums a norm in float32, so it may be off by this share for each element.
_DUMPED_NORM_ERROR = 1e-9
# Each pipeline stage counts `seq` for itself, so rows of different stages are put in this order of
# kinds.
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


def _query(steps: list[int], attempts: list[int]) -> tuple[str, dict]:
    params = {"first": steps[0], "last": steps[-1], "steps": steps, "attempts": attempts}
    return read_sql("compare/side"), params


def _batches(
    a: Side, b: Side, pairs: list[Pair], steps: list[int], connection: Connection
) -> Iterator[list[pa.Table]]:
    """Both sides' rows, as side.sql gives them, for a few steps at a time."""
    if isinstance(a.source, Dump) or isinstance(b.source, Dump):
        for some, *summaries in as_summaries(a, b, pairs, steps):
            query = _query(some, [0] * len(some))
            yield [fetch(connection.register("summary", table), *query) for table in summaries]
        return
    width = max(len(a.tensors), len(b.tensors)) * max(a.sketch, b.sketch, 64)
    size = max(1, _BATCH_VALUES // width)
    for start in range(0, len(steps), size):
        some = steps[start : start + size]
        yield [
            run.sql(*_query(some, [attempts[step] for step in some]))
            for run, attempts in ((a.source, a.attempts), (b.source, b.attempts))
        ]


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
    dumped = isinstance(a.source, Dump) or isinstance(b.source, Dump)
    params = {"order_of_b": staged_a and not staged_b, "norm_error": _DUMPED_NORM_ERROR * dumped}
    with connect() as connection:
        connection.register("pairs", _pairs_table(pairs, staged_a and staged_b))
        for ours, theirs in _batches(a, b, pairs, steps, connection):
            connection.register("rows_a", ours).register("rows_b", theirs)
            table = fetch(connection, read_sql("compare/measure"), params)
            columns = {name: table[name].to_numpy() for name in table.column_names}
            edges = np.flatnonzero(np.diff(columns["step"], prepend=-1, append=-1))
            for first, end in pairwise(edges):
                yield Rows(**{name: column[first:end] for name, column in columns.items()})
