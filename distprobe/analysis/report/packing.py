"""Arrays of numbers as short text, which web/data.js reads back."""

import base64
import zlib
from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa

Packed = dict[str, str]

# Twelve bits of a mantissa are enough for the three digits that the page shows.
_DROPPED_BITS = 40


def numbers(column: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A column as float64, with NaN for null."""
    return np.asarray(column.cast(pa.float64(), safe=False))


def pack(values: Any, *, exact: bool = True) -> Packed:
    """float64 values, a byte plane at a time so that like bytes meet, deflated, in base64."""
    bits = np.array(values, dtype="<f8").ravel().view("<u8")
    if not exact:
        shift = np.uint64(_DROPPED_BITS)
        rounded = (bits + np.uint64(1 << (_DROPPED_BITS - 1))) >> shift << shift
        bits = np.where(np.isfinite(rounded.view("<f8")), rounded, bits)
    planes = bits.view(np.uint8).reshape(-1, 8).T.tobytes()
    return {"packed": base64.b64encode(zlib.compress(planes, 3)).decode()}


def pack_grid(
    cells: pa.Table, rows: np.ndarray, shape: tuple[int, int], skip: Collection[str] = ()
) -> dict[str, Packed]:
    """A row-major grid for each column of `cells`, whose places are `rows` and `column`."""
    places, grids = (rows, np.asarray(cells["column"])), {}
    for field in cells.schema:
        if field.name not in ("column", *skip):
            grid = np.full(shape, np.nan)
            grid[places] = numbers(cells[field.name])
            grids[field.name] = pack(grid, exact=not pa.types.is_floating(field.type))
    return grids


def pack_steps(cells: pa.Table, rows: np.ndarray, skip: Collection[str]) -> dict[str, Any]:
    """The grids of `cells`, and the `first` and `last` step of each column."""
    edges = {edge: sorted(cells[edge].unique().to_pylist()) for edge in ("first", "last")}
    shape = (int(rows.max()) + 1, len(edges["first"]))
    return {**edges, "cells": pack_grid(cells, rows, shape, [*skip, *edges])}
