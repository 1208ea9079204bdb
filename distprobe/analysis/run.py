"""`open_run` and `Run`: a run's tables, as Arrow and through SQL."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.result import Comparison
from distprobe.analysis.compare.runs import compare_runs
from distprobe.analysis.diagnose import Diagnosis, diagnose
from distprobe.analysis.filters import where
from distprobe.analysis.msprobe.dump import find_dump
from distprobe.analysis.reader import Reader, read_run
from distprobe.analysis.tensors import load_tensor
from distprobe.format.errors import DistprobeWarning
from distprobe.format.schema import CHECKPOINTS, SHARDS, SUMMARY
from distprobe.format.wording import some

_COVERAGE = pa.schema(
    [
        *map(SHARDS.field, ("attempt", "rank", "host")),
        ("status", pa.string()),
        ("last_step", pa.int64()),
        *((name, pa.string()) for name in ("last_kind", "last_name")),
        *((name, pa.int64()) for name in ("rows", "rows_dropped", "rows_lost")),
        ("warnings", pa.list_(pa.string())),
    ]
)


class Run:
    """A run as it was when `open_run` read it. Open a live run again to see further steps."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._reader.folder.root

    def sql(self, query: str, params: Any = None) -> pa.Table:
        """Run DuckDB SQL over the views `shards`, `summary` and `checkpoints`.

        `latest` and `latest_shards` hold, for each step, only the last attempt that reached it.
        `params` fills `?` from a list, or `$name` from a dict.
        """
        return self._reader.sql(query, params)

    def summary(self, **filters: Any) -> pa.Table:
        """The summary's rows of every attempt. A filter is a column and a value or a list of
        values; `attempt`, `step` and `rank` also take ranges such as `"0-99:10"`."""
        order = "attempt, step, first_rank, seq, kind, name, slot"
        return self.sql(f"FROM summary WHERE {where(SUMMARY, filters)} ORDER BY {order}")

    def shards(self, **filters: Any) -> pa.Table:
        """The ranks' own rows, filtered like `summary`."""
        order = "attempt, step, rank, seq, kind, name, slot, call"
        return self.sql(f"FROM shards WHERE {where(SHARDS, filters)} ORDER BY {order}")

    def checkpoints(self, **filters: Any) -> pa.Table:
        """The tensors of the checkpoints that `distprobe merge` has checked."""
        return self.sql(f"FROM checkpoints WHERE {where(CHECKPOINTS, filters)}")

    def diagnose(
        self, thresholds: dict[str, float] | None = None, *, whole: bool = False
    ) -> Diagnosis:
        """What went wrong, root cause first. `thresholds` is like `{"spike.factor": 10}`.

        With `whole`, every step of a long run is checked again, and not only the new ones.
        """
        return diagnose(self._reader, thresholds, whole=whole or None)

    def compare(
        self,
        other: "Run | str | Path",
        *,
        tolerance: float | None = None,
        names: Mapping[str, str] | None = None,
        exclude: Any = None,
        steps: Any = "all",
        attempts: tuple[int | None, int | None] = (None, None),
    ) -> Comparison:
        """Where this run and `other` part, and how far apart each tensor is at each step.

        `tolerance` is a fixed relative distance in place of the one that follows rounding. `names`
        maps this run's names, or their beginnings, to the other's. `attempts` picks one of each.
        `other` may be a folder that msprobe's gradient probe wrote.
        """
        b = other._reader if isinstance(other, Run) else find_dump(other) or open_run(other)._reader
        return compare_runs(self._reader, b, tolerance, names, exclude, steps, attempts)

    def tensor(self, name: str, *, step: int, kind: str = "grad", **which: Any) -> np.ndarray:
        """A whole tensor that the run saved, joined across shards.

        `which` may give `slot`, `call`, `attempt`, `directions`, and `rank` for one rank's own.
        """
        return load_tensor(self._reader.folder, name, step=step, kind=kind, **which)

    def coverage(self) -> pa.Table:
        """A row for each attempt and rank: how far it got, and what it lost or warned of."""
        rows = [
            {
                "attempt": attempt.attempt,
                "host": rank.record and rank.record.host,
                "warnings": rank.record.warnings if rank.record else [],
                **{name: getattr(rank, name) for name in _COVERAGE.names if hasattr(rank, name)},
            }
            for attempt in self._reader.coverage()
            for rank in attempt.ranks
        ]
        return pa.Table.from_pylist(rows, _COVERAGE)


def open_run(path: str | Path) -> Run:
    """The run at `path`, finished or live, with its summary brought up to date."""
    reader = read_run(path)
    if left_out := reader.left_out():
        warnings.warn(f"{path}: {some(left_out, 1)}", DistprobeWarning, 2)
    return Run(reader)
