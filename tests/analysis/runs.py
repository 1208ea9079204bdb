"""Writes runs from NumPy arrays, with statistics that owe nothing to distprobe's kernels."""

import datetime
import hashlib
import uuid
from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.folder import create_folder
from distprobe.format.schema import SHARDS
from distprobe.format.version import footer

MOMENTS = ("mean", "abs_mean", "std", "rms", "l2")
EXACT = ("numel", "n_nan", "n_inf", "n_zero", "n_neg", "min", "max", "abs_max")
EXACT += ("hist_exp", "hist_count", "fingerprint")


def _hash(*parts):
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "big")


def statistics(values, offset=0, bounds=None, buckets=64):
    """The statistics columns. The two hashes are stand-ins that add up as the real ones do."""
    values = np.asarray(values, np.float64).ravel()
    finite = values[np.isfinite(values)]
    exponents, counts = np.unique(np.frexp(finite[finite != 0])[1] - 1, return_counts=True)
    sketch = [0.0] * buckets
    for index, value in enumerate(values.tolist(), offset):
        if np.isfinite(value):
            sketch[_hash(index) % buckets] += value * (-1) ** (_hash(index) >> 63)
    fingerprint = sum(_hash(i, value) for i, value in enumerate(values.tolist(), offset))
    with np.errstate(over="ignore"):
        row = {
            "numel": values.size,
            "n_nan": int(np.isnan(values).sum()),
            "n_inf": int(np.isinf(values).sum()),
            "n_zero": int((values == 0).sum()),
            "n_neg": int((finite < 0).sum()),
            "hist_exp": exponents.tolist(),
            "hist_count": counts.tolist(),
            "fingerprint": f"{fingerprint % 2**64:016x}",
            "sketch": np.array(sketch, np.float32).tolist(),
            **dict.fromkeys(("min", "max", "abs_max", *MOMENTS)),
        }
    if bounds:
        places = np.searchsorted(bounds, values[~np.isnan(values)])
        row |= {
            "bounds": bounds,
            "bound_counts": np.bincount(places, None, len(bounds) + 1).tolist(),
        }
    if finite.size:
        top = float(np.abs(finite).max())
        scale = 2.0 ** (np.frexp(top)[1] - 1).item()
        x = finite / scale
        moments = (x.mean(), np.abs(x).mean(), x.std(), np.sqrt((x**2).mean()), np.linalg.norm(x))
        row |= {"min": finite.min(), "max": finite.max(), "abs_max": top}
        row |= {name: float(value) * scale for name, value in zip(MOMENTS, moments, strict=True)}
    return row


def row(values, *, offset=0, bounds=None, **columns):
    """One row of `shards`: by default rank 0's own gradient of `w`. No values means no gradient."""
    shape = [3] if values is None else list(np.shape(values))
    return {
        **{"attempt": 0, "step": 0, "rank": 0, "host": "node", "kind": "grad", "name": "w"},
        **{"slot": "", "call": 0, "seq": 0, "dtype": "float32", "compute_dtype": "float32"},
        **{"shape": shape, "global_shape": shape, "layout": "local", "first_rank": 0},
        "time": datetime.datetime(2026, 1, 1, tzinfo=datetime.timezone.utc),
        **({} if values is None else statistics(values, offset, bounds)),
        **columns,
    }


def sharded(values, cuts=(), replicas=1, **columns):
    """The rows of a flat tensor that is cut at `cuts`. Ranks count through replicas' pieces."""
    edges = [0, *cuts, len(values)]
    n = len(edges) - 1
    place = {"layout": "global", "n_shards": n, "n_replicas": replicas}
    place |= {"global_shape": [len(values)], **columns}
    return [
        row(values[edges[i] : edges[i + 1]], offset=edges[i], shard=i, rank=copy * n + i, **place)
        for copy in range(replicas)
        for i in range(n)
    ]


def write_shards(folder, rows, schema=SHARDS):
    """Write a file for each attempt and rank in `rows`, and return their paths."""
    owned, paths = defaultdict(list), []
    for each in rows:
        owned[each["attempt"], each["rank"]].append(each)
    for (attempt, rank), own in sorted(owned.items()):
        paths.append(folder.rank_shards(attempt, rank) / f"{uuid.uuid4().hex}.parquet")
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        table = pa.Table.from_pylist(own, schema.with_metadata(footer(folder.run_id)))
        with atomic_path(paths[-1]) as temporary, temporary.open("wb") as file:
            pq.write_table(table, file)
    return paths


def write_run(path, rows, *, world_size=None, ranks="all", records=None, run_id=None):
    """A run of `rows` whose ranks finished. `records` changes a rank's, or with None omits it."""
    folder = create_folder(path, run_id)
    write_shards(folder, rows)
    for attempt in {each["attempt"] for each in rows}:
        own = [each for each in rows if each["attempt"] == attempt]
        size = world_size or max(each["rank"] for each in own) + 1
        folder.attempt(attempt).mkdir(parents=True, exist_ok=True)
        write_attempt(folder, AttemptRecord(attempt, size, ranks=ranks))
        for rank in range(size):
            if (changes := (records or {}).get(rank, {})) is not None:
                written = sum(each["rank"] == rank for each in own)
                fields = {"status": "finished", "rows_written": written, **changes}
                write_rank(folder, RankRecord(attempt, rank, **fields))
    return folder
