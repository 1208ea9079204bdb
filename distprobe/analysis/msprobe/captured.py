"""A run's gradients, as msprobe would have seen them had each rank held whole tensors."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from distprobe.analysis.database import read_sql
from distprobe.analysis.msprobe.gradient import ByRank, Gradient
from distprobe.analysis.reader import Reader
from distprobe.analysis.tensors import StoredPiece, join, saved_tensors
from distprobe.format.attempts import read_ranks

Row = dict[str, Any]
Load = Callable[[], np.ndarray]

_BATCH_ROWS = 100_000


def _reader(row: Row, pieces: list[StoredPiece], directions: bool) -> Load | None:
    """What reads the gradient's saved directions, or else its saved values."""
    pieces = [piece for piece in pieces if piece.saved.directions == directions]
    if row["whole"]:
        return next((piece.read for piece in pieces if piece.saved.rank == row["rank"]), None)
    if not pieces:
        return None
    first = pieces[0].saved
    if first.layout == "partial":
        whole = not directions and len(pieces) == (first.n_shards or 1) * (first.n_replicas or 1)
    else:
        whole = len({piece.saved.shard for piece in pieces}) == (first.n_shards or 1)
    return partial(join, pieces) if whole else None


def _extremes(row: Row, directions: Load | None) -> tuple[float | None, ...]:
    """max, min and norm over all values. A row's are over the finite ones."""
    if row["n_nan"]:
        return math.nan, math.nan, math.nan
    if not row["n_inf"]:
        return row["max"], row["min"], row["l2"] or 0.0
    if directions is None:
        return None, None, math.inf
    finite_above = row["numel"] - row["n_inf"] - row["n_zero"] - row["n_neg"]
    n_above = int(directions().sum()) - finite_above
    high = math.inf if n_above else -math.inf if row["max"] is None else row["max"]
    low = -math.inf if n_above < row["n_inf"] else math.inf if row["min"] is None else row["min"]
    return high, low, math.inf


def _gradient(row: Row, param_name: str, pieces: list[StoredPiece], hashed: bool) -> Gradient:
    values, directions = _reader(row, pieces, False), _reader(row, pieces, True)
    if values and not directions:
        directions = partial(lambda read: read() > 0, values)
    md5, shares = row["md5"], None
    if hashed and values and not md5:
        md5 = hashlib.md5(values().astype("<f4").tobytes(), usedforsecurity=False).hexdigest()
    if row["known"]:
        counts = [*(row["bound_counts"] or ()), row["n_zero"]]
        shares = tuple(count / max(row["numel"], 1) for count in counts)
    high, low, norm = _extremes(row, directions) if row["known"] else (None, None, None)
    shape, dtype = tuple(row["global_shape"] or ()), row["compute_dtype"]
    return Gradient(row["name"], param_name, shape, high, low, norm, md5, shares, dtype, directions)


def _step(
    run: Reader, attempt: int, rows: list[Row], names: Mapping[int, dict[str, str]], hashed: bool
) -> ByRank:
    pieces = defaultdict(list)
    for piece in saved_tensors(run.folder, rows[0]["step"]):
        if (piece.saved.attempt, piece.saved.kind, piece.saved.call) == (attempt, "grad", 0):
            pieces[piece.saved.name, piece.saved.first_rank].append(piece)
    # A sharded gradient is one object on all its ranks, so that it is read and written once.
    made: dict[tuple, Gradient] = {}
    by_rank: ByRank = {}
    for rank, own in groupby(rows, key=lambda row: row["rank"]):
        wrapped, gradients = names.get(rank, {}), []
        places = {name: place for place, name in enumerate(wrapped)}
        for row in sorted(own, key=lambda row: places.get(row["name"], len(places))):
            name, stage = row["name"], row["first_rank"]
            if (key := (name, stage, rank if row["whole"] else None)) not in made:
                made[key] = _gradient(row, wrapped.get(name) or name, pieces[name, stage], hashed)
            gradients.append(made[key])
        by_rank[rank] = gradients
    return by_rank


def captured_gradients(
    run: Reader, attempts: Mapping[int, int], *, hashed: bool
) -> Iterator[tuple[int, ByRank]]:
    """Each step in `attempts`, from its attempt there. `hashed` adds the MD5 of saved tensors."""

    @cache
    def names(attempt: int) -> dict[int, dict[str, str]]:
        return {record.rank: record.wrapped_names for record in read_ranks(run.folder, attempt)}

    pending, size = sorted(attempts), 1
    while pending:
        steps, pending = pending[:size], pending[size:]
        params = {"first": steps[0], "last": steps[-1], "steps": steps}
        params["attempts"] = [attempts[step] for step in steps]
        table = run.sql(read_sql("msprobe/gradients"), params)
        rows = {k: list(group) for k, group in groupby(table.to_pylist(), lambda r: r["step"])}
        for step in steps:
            attempt = attempts[step]
            yield (
                step,
                _step(run, attempt, rows[step], names(attempt), hashed) if step in rows else {},
            )
        size = max(1, min(16 * size, size * _BATCH_ROWS // max(len(table), 1)))
