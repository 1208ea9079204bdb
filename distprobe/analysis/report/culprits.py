"""The report's pictures of each sample's loss, and of the operators around a NaN."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow.compute as pc

from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.operators import Row, operator_in_words, operators_of
from distprobe.analysis.reader import Reader
from distprobe.analysis.report.packing import pack, pack_steps

# With more places in a step's batches than this, each rank has one row.
_MOST_PLACES = 512
# How many operators are listed on each side of the one that made the NaN.
_NEIGHBOURS = 6
_FIGURES = ("numel", "n_nan", "n_inf", "min", "max", "abs_max")


def samples(run: Reader, n_cells: int, n_columns: int) -> list[dict[str, Any]]:
    """For each loss function, a grid of its samples by steps."""
    params = {"places": _MOST_PLACES, "cells": n_cells, "columns": n_columns}
    cells, grids = run.sql(read_sql("report/samples"), params), []
    for tensor in cells["id"].unique().to_pylist():
        own = cells.filter(pc.equal(cells["id"], tensor))
        rows = np.asarray(own["row"])
        grids.append(
            {
                "id": tensor,
                "by_rank": own["by_rank"][0].as_py(),
                "ranks": np.asarray(own["rank"])[np.unique(rows, return_index=True)[1]].tolist(),
                **pack_steps(own, rows, skip=["id", "by_rank", "rank", "row"]),
            }
        )
    return grids


def _roles(rows: Sequence[Row], origin: Row) -> dict[int, str]:
    """By their numbers, the operators that `origin` read, and those that its NaN or Inf reached."""
    roles = {**dict.fromkeys(origin["inputs"], "input"), origin["number"]: "origin"}
    for row in rows:
        read = {roles.get(number) for number in row["inputs"]}
        if (row["n_nan"] or row["n_inf"]) and read & {"origin", "reached"}:
            roles[row["number"]] = "reached"
    return roles


def _around(rows: Sequence[Row], origin: Row) -> list[Row]:
    """The neighbours of `origin`, its inputs, and the operator that made a NaN of its Inf."""
    roles, middle = _roles(rows, origin), rows.index(origin)
    placed: list[Row] = [
        row | {"at": at, "role": roles.get(row["number"])} for at, row in enumerate(rows)
    ]
    first_nan = next((row for row in placed[middle:] if row["role"] and row["n_nan"]), None)
    inputs = [row for row in placed if row["role"] == "input"][-_NEIGHBOURS:]
    return [
        row
        for row in placed
        if abs(row["at"] - middle) <= _NEIGHBOURS or row is first_nan or row in inputs
    ]


def operators(run: Reader, findings: Iterable[Finding]) -> dict[str, Any] | None:
    """The operators around the one that a finding names, or None if no finding names one."""
    finding = next((each for each in findings if each.kind == "operator"), None)
    if finding is None:
        return None
    found = run.sql(
        "SELECT attempt, step, rank, seq FROM report_shards WHERE kind = 'operator' AND step = ?"
        " AND name = ? AND slot = ? AND rank IN ? AND n_nan + n_inf > 0 ORDER BY rank, seq LIMIT 1",
        [finding.step, finding.name, finding.slot, list(finding.ranks)],
    ).to_pylist()
    if not found:
        return None
    attempt, step, rank, seq = found[0].values()
    rows = operators_of(run, attempt, step, rank, ", ".join(_FIGURES))
    listed = _around(rows, next(row for row in rows if row["seq"] == seq))
    keys = ("at", "role", "name", "slot", "first_rank")
    return {
        "step": step,
        "rank": rank,
        "count": len(rows),
        "rows": [
            {key: row[key] for key in keys} | {"words": operator_in_words(row)} for row in listed
        ],
        "figures": {key: pack([row[key] for row in listed]) for key in _FIGURES},
    }
