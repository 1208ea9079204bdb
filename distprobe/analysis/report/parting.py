"""The numbers behind the pictures of where and how fast two runs part."""

from functools import partial

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.result import IDENTICAL, STATUSES, Comparison
from distprobe.analysis.database import connect, fetch, read_sql
from distprobe.analysis.report.packing import pack_grid
from distprobe.analysis.report.pictures import MOST_COLUMNS, Data, of_kind, share, thin_curves

_CELLS = 150_000
_COUNTED = STATUSES[IDENTICAL:]
_NAME = pa.schema([(key, pa.string()) for key in ("kind", "name", "slot")])


def _grid(kind: str, cells: pa.Table, pairs: pa.Table) -> Data:
    edges = cells.group_by(["first", "last"]).aggregate([]).sort_by("first").to_pydict()
    rows = np.searchsorted(np.asarray(pairs["id"]), np.asarray(cells["id"]))
    shape = (len(pairs), len(edges["first"]))
    packed = pack_grid(cells, rows, shape, skip=["kind", "id", "first", "last"])
    return {"kind": kind, **edges, **pairs.select(["name", "slot"]).to_pydict(), "cells": packed}


def _followed(comparison: Comparison) -> list[Data]:
    """A tensor of each kind: the one in which the runs part, or else the one furthest apart."""
    counted = [row for row in comparison.overview.to_pylist() if row["status"] in _COUNTED]
    # The last row of a kind is kept.
    rows = sorted(counted, key=lambda row: row["max_distance"] or 0)
    if comparison.first:
        rows.append(vars(comparison.first))
    return list({row["kind"]: {key: row[key] for key in _NAME.names} for row in rows}.values())


def parting(comparison: Comparison, detail: float) -> Data:
    """Each kind's distances by step, and by tensor and step."""
    pairs = comparison.overview.select(_NAME.names)
    pairs = pairs.append_column("id", pa.array(np.arange(len(pairs))))
    params = {"columns": share(_CELLS * detail, len(pairs), MOST_COLUMNS), "statuses": STATUSES}
    followed = _followed(comparison)
    with connect() as connection:
        connection.register("tensors", comparison.tensors)
        connection.register("pairs", pairs)
        connection.register("followed", pa.Table.from_pylist(followed, _NAME))
        cells = fetch(connection, read_sql("report/distances"), params)
        curves = thin_curves(partial(fetch, connection), read_sql("report/parting"))
    kinds = sorted(cells["kind"].unique().to_pylist())
    grids = [_grid(kind, of_kind(cells, kind), of_kind(pairs, kind)) for kind in kinds]
    first = comparison.first or comparison.first_unequal
    return {
        "statuses": STATUSES,
        "distances": curves,
        "followed": followed,
        "grids": grids,
        "first": first and {key: vars(first)[key] for key in ("step", "kind", "name", "slot")},
    }
