"""The numbers behind the pictures of where and how fast two runs part."""

from functools import partial

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.result import STATUSES, Comparison
from distprobe.analysis.database import connect, fetch, read_sql
from distprobe.analysis.report.packing import pack_grid
from distprobe.analysis.report.pictures import MOST_COLUMNS, Data, of_kind, share, thin_curves

_CELLS = 250_000


def _grid(kind: str, cells: pa.Table, pairs: pa.Table) -> Data:
    edges = cells.group_by(["first", "last"]).aggregate([]).sort_by("first").to_pydict()
    rows = np.searchsorted(np.asarray(pairs["id"]), np.asarray(cells["id"]))
    shape = (len(pairs), len(edges["first"]))
    packed = pack_grid(cells, rows, shape, skip=["kind", "id", "first", "last"])
    return {"kind": kind, **edges, **pairs.select(["name", "slot"]).to_pydict(), "cells": packed}


def parting(comparison: Comparison, detail: float) -> Data:
    """Each kind's distances by step, and by tensor and step."""
    pairs = comparison.overview.select(["kind", "name", "slot"])
    pairs = pairs.append_column("id", pa.array(np.arange(len(pairs))))
    params = {"columns": share(_CELLS * detail, len(pairs), MOST_COLUMNS), "statuses": STATUSES}
    with connect() as connection:
        connection.register("tensors", comparison.tensors)
        connection.register("pairs", pairs)
        cells = fetch(connection, read_sql("report/distances"), params)
        curves = thin_curves(partial(fetch, connection), read_sql("report/parting"))
    kinds = sorted(cells["kind"].unique().to_pylist())
    grids = [_grid(kind, of_kind(cells, kind), of_kind(pairs, kind)) for kind in kinds]
    first = comparison.first or comparison.first_unequal
    return {
        "statuses": STATUSES,
        "distances": curves,
        "grids": grids,
        "first": first and {key: vars(first)[key] for key in ("step", "kind", "name", "slot")},
    }
