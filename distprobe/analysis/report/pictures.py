"""The numbers behind the report's pictures, thinned in DuckDB to a size that does not grow."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.reader import Reader
from distprobe.analysis.report.culprits import operators, samples
from distprobe.analysis.report.kept import kept_steps
from distprobe.analysis.report.links import pictures_of, view_of
from distprobe.analysis.report.packing import numbers, pack, pack_grid
from distprobe.analysis.report.resources import MEMORIES, memory_points, times

Data = dict[str, Any]

# With more columns than this, one would be too narrow to see.
MOST_COLUMNS = 300
# What the whole page may hold of each. Together they come to about 15 MB.
_LAYER_CELLS = 250_000
_RANK_CELLS = 400_000
_TIME_CELLS = 40_000
_SAMPLE_CELLS = 60_000
_HISTOGRAMS = 20_000
_STRETCHES = 600
# A run with no more rows than this leaves room for the histogram of every step.
_SHORT_RUN = 100_000


def _query(run: Reader, name: str, **params: Any) -> pa.Table:
    """The result of this package's `name`.sql."""
    return run.sql(read_sql(f"report/{name}"), params or None)


def share(budget: float, among: int, most: int) -> int:
    """An equal share of `budget` for each of `among`, from 2 up to `most`."""
    return max(2, min(most, int(budget) // max(among, 1)))


def thin_curves(sql: Callable[..., pa.Table], points: str) -> list[Data]:
    """The curves of a query that gives `curve`, `step`, `value` and `caveat`, run by `sql`."""
    sql(f"CREATE OR REPLACE TEMP VIEW report_points AS {points}")
    return [
        curve | {key: pack(curve[key]) for key in ("steps", "values", "bursts")}
        for curve in sql(read_sql("report/curves"), {"stretches": _STRETCHES}).to_pylist()
    ]


def curves(run: Reader) -> Data:
    """Losses and global gradient norms by step."""
    norms = (
        "WITH latest AS NOT MATERIALIZED (FROM report_rows)"
        f" SELECT kind AS curve, step, norm AS value, caveat FROM ({read_sql('grad_norm')})"
    )
    return {
        "loss": thin_curves(run.sql, read_sql("report/losses")),
        "norm": thin_curves(run.sql, norms),
    }


def of_kind(table: pa.Table, kind: str) -> pa.Table:
    return table.filter(pc.equal(table["kind"], kind))


def _columns(run: Reader, column: str) -> dict[str, Data]:
    """For each kind, the first and last step of each column."""
    found = run.sql(
        "SELECT kind, list(first ORDER BY first) AS first, list(last ORDER BY first) AS last FROM"
        f" (SELECT kind, min(step) AS first, max(step) AS last FROM report_columns"
        f" GROUP BY kind, {column}) GROUP BY kind ORDER BY kind"
    )
    return {row["kind"]: row for row in found.to_pylist()}


def _by_layer(run: Reader, query: str, tensors: pa.Table) -> list[Data]:
    """A grid of tensors by steps for each kind of which `query` gives cells."""
    cells, grids = _query(run, query), []
    ids = np.asarray(cells["id"])
    for kind, columns in _columns(run, "layer_column").items():
        own = np.asarray(of_kind(tensors, kind)["id"])
        chosen = np.isin(ids, own)
        if chosen.any():
            start, n = int(own[0]), len(own)
            shape = (n, len(columns["first"]))
            packed = pack_grid(cells.filter(chosen), ids[chosen] - start, shape, skip=["id"])
            grids.append({**columns, "start": start, "count": n, "cells": packed})
    return grids


def _ranks(run: Reader, ranks: list[int]) -> list[Data]:
    cells, grids = _query(run, "ranks"), []
    for kind, columns in _columns(run, "rank_column").items():
        if own := of_kind(cells, kind):
            rows = np.searchsorted(ranks, np.asarray(own["rank"]))
            packed = pack_grid(own, rows, (len(ranks), len(columns["first"])), ["kind", "rank"])
            grids.append({**columns, "cells": packed})
    return grids


def _histograms(run: Reader, findings: Collection[Finding]) -> Data:
    kinds, names, steps = ([getattr(f, key) for f in findings] for key in ("kind", "name", "step"))
    _query(run, "histograms", kinds=kinds, names=names, steps=steps)
    table = run.sql(
        "SELECT id, step, numel, n_zero, n_nan, n_inf, abs_max, loss_scale, hist_exp, hist_count,"
        " len(hist_exp) AS length FROM report_rows JOIN report_histograms"
        " USING (kind, name, slot, first_rank, step) WHERE hist_exp IS NOT NULL ORDER BY id, step"
    )
    return {
        name: pack(numbers(pc.list_flatten(column) if name.startswith("hist_") else column))
        for name, column in zip(table.column_names, table.columns, strict=True)
    }


def _tensor_list(tensors: pa.Table) -> Data:
    texts = ("kind", "name", "slot", "first_rank", "dtype", "shape", "layout")
    figures = ("first", "last", "last_step", "abs_max", "nan_step", "inf_step", "odd_step")
    return {
        **tensors.select(texts).to_pydict(),
        **{name: pack(numbers(tensors[name])) for name in figures},
    }


def _finding(run: Reader, finding: Finding, tensors: pa.Table, others: Collection[str]) -> Data:
    """Where `finding` is in the pictures. A spike also gets the sizes that it is measured from."""
    drawn = set(zip(tensors["kind"].to_pylist(), tensors["name"].to_pylist(), strict=True))
    view = view_of(finding) | {"pictures": pictures_of(finding, drawn, others)}
    if finding.rule == "spike":
        usual = _query(run, "usual", **{key: view[key] for key in ("kind", "step", "statistic")})
        view["usual"] = pack(numbers(usual["usual"]))
    return view


def pictures(
    run: Reader, findings: Mapping[int, Finding], detail: float, stacks: Collection[int]
) -> Data:
    """Everything that is drawn of the rows that `select_rows` chose, with `findings` by number.

    `stacks` are the attempts whose ranks are listed by stack.
    """
    coverage = run.coverage()
    records = [record for attempt in coverage for record in attempt.records]
    declared = dict.fromkeys(name for record in records for name in record.wrapped_names)
    _query(run, "tensors", declared=list(declared))
    tensors = run.sql("FROM report_tensors ORDER BY id")
    ranks = sorted({r.rank for attempt in coverage for r in attempt.ranks if r.selected or r.rows})
    n_kinds = len(tensors["kind"].unique())
    n_rows = run.sql("SELECT count(*) FROM report_rows")[0][0].as_py()
    histograms = share(_HISTOGRAMS * detail, len(tensors), 40)
    _query(
        run,
        "columns",
        layers=share(_LAYER_CELLS * detail, len(tensors), MOST_COLUMNS),
        ranks=share(_RANK_CELLS * detail, len(ranks) * n_kinds, MOST_COLUMNS),
        histograms=n_rows + 1 if n_rows <= _SHORT_RUN * detail else histograms,
    )
    rank_grids = _ranks(run, ranks) if len(ranks) > 1 else []
    timed = times(run, share(_TIME_CELLS * detail, len(ranks), MOST_COLUMNS))
    memory = {name: thin_curves(run.sql, memory_points(name)) for name in MEMORIES}
    kinds = run.sql("SELECT DISTINCT kind FROM report_columns")["kind"].to_pylist()
    sampled = samples(run, int(_SAMPLE_CELLS * detail), MOST_COLUMNS) if "sample" in kinds else []
    around = operators(run, findings.values())
    kept = kept_steps(run, MOST_COLUMNS) if "pulse" in kinds else None
    drawn = {"ranks": rank_grids, "timing": timed, "memory": memory["host"]}
    drawn |= {"samples": sampled, "operators": around, "kept": kept}

    def others(finding: Finding) -> list[str]:
        return [name for name, has in {**drawn, "stacks": finding.attempt in stacks}.items() if has]

    return {
        "times": timed,
        "memory": memory,
        "samples": sampled,
        "operators": around,
        "kept": kept,
        "curves": curves(run),
        "tensors": _tensor_list(tensors),
        "layers": _by_layer(run, "layers", tensors),
        "updates": _by_layer(run, "updates", tensors),
        "histograms": _histograms(run, findings.values()),
        "ranks": ranks,
        "rank_grids": rank_grids,
        "findings": {n: _finding(run, f, tensors, others(f)) for n, f in findings.items()},
    }
