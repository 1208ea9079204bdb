"""`open_run` and `Run`: a run's tables, as Arrow and through SQL."""

import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.analysis.compare.result import Comparison
from distprobe.analysis.compare.runs import compare_runs
from distprobe.analysis.coverage import Coverage, with_last_tensors
from distprobe.analysis.database import connect, fetch, identifier, literal, read_sql, select_files
from distprobe.analysis.diagnose import Diagnosis, diagnose
from distprobe.analysis.inventory import check_footer, select_shards
from distprobe.analysis.msprobe.dump import find_dump
from distprobe.analysis.summary import Merged, update_summary
from distprobe.format.errors import ConfigError, DistprobeWarning, InputError, suggest
from distprobe.format.folder import RunFolder, open_folder
from distprobe.format.ranges import parse_ranges
from distprobe.format.schema import CHECKPOINTS, SHARDS, SUMMARY

_RANGED = ("attempt", "step", "rank", "first_rank")


def _condition(column: str, value: Any, kind: pa.DataType) -> str:
    name = identifier(column)
    if value is None:
        return f"{name} IS NULL"
    values = list(value) if isinstance(value, list | tuple | set) else [value]
    if not values:
        return "false"
    if column in _RANGED:
        parts = parse_ranges(value, column).parts
        return " OR ".join(
            f"{name} BETWEEN {p.start} AND {p[-1]} AND ({name} - {p.start}) % {p.step} = 0"
            for p in parts
        )
    if pa.types.is_list(kind):
        raise ConfigError(f"cannot filter on the list column {column!r}; use Run.sql")
    return f"{name} IN ({', '.join(literal(str(item)) for item in values)})"


def where(schema: pa.Schema, filters: dict[str, Any]) -> str:
    """The SQL condition for `filters`, as `Run.summary` takes them."""
    for column in filters:
        if column not in schema.names:
            raise ConfigError(f"no column is named {column!r}{suggest(column, schema.names)}")
    conditions = (_condition(key, value, schema.field(key).type) for key, value in filters.items())
    return " AND ".join(f"({condition})" for condition in conditions) or "true"


def _select_table(path: Path, schema: pa.Schema, run_id: str) -> str:
    """A query for one Parquet file, which gives no rows if the file is absent or unreadable."""
    with suppress(OSError, ValueError, pa.ArrowException), path.open("rb") as handle:
        file = pq.ParquetFile(handle)
        check_footer(file, path, run_id)
        return select_files([path], file.schema_arrow.names, schema)
    return select_files([], [], schema)


class Run:
    """A run as it was when `open_run` read it. Open a live run again to see further steps."""

    def __init__(self, folder: RunFolder, merged: Merged) -> None:
        self.folder = folder
        self._merged = merged
        self._connection = connect()
        tables = {
            "shards": select_shards(folder, merged.files),
            "summary": _select_table(merged.summary, SUMMARY, folder.run_id),
            "checkpoints": _select_table(folder.checkpoint_table, CHECKPOINTS, folder.run_id),
        }
        views = "".join(f"CREATE VIEW {name} AS {query};" for name, query in tables.items())
        self.sql(views + read_sql("views"))

    def __repr__(self) -> str:
        return f"Run({str(self.folder.root)!r})"

    def sql(self, query: str, params: Any = None) -> pa.Table:
        """Run DuckDB SQL over the views `shards`, `summary` and `checkpoints`.

        `latest` and `latest_shards` hold, for each step, only the last attempt that reached it.
        `params` fills `?` from a list, or `$name` from a dict.
        """
        try:
            query.encode()
            if not self._connection.extract_statements(query):
                raise ConfigError("the query is empty; try: SELECT * FROM summary LIMIT 5")
            return fetch(self._connection, query, params)
        except (duckdb.Error, OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"the query failed: {error}") from None

    def summary(self, **filters: Any) -> pa.Table:
        """The summary's rows of every attempt. A filter is a column and a value or a list of
        values; `attempt`, `step` and `rank` also take ranges such as `"0-99:10"`."""
        return self.sql(f"FROM summary WHERE {where(SUMMARY, filters)}")

    def shards(self, **filters: Any) -> pa.Table:
        """The ranks' own rows, filtered like `summary`."""
        order = "attempt, step, rank, seq, kind, name, slot, call"
        return self.sql(f"FROM shards WHERE {where(SHARDS, filters)} ORDER BY {order}")

    def checkpoints(self, **filters: Any) -> pa.Table:
        """The tensors of the checkpoints that `distprobe merge` has checked."""
        return self.sql(f"FROM checkpoints WHERE {where(CHECKPOINTS, filters)}")

    def diagnose(self, thresholds: dict[str, float] | None = None) -> Diagnosis:
        """What went wrong, root cause first. `thresholds` is like `{"spike.factor": 10}`."""
        return diagnose(self, thresholds)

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
        b = other if isinstance(other, Run) else find_dump(other) or open_run(other)
        return compare_runs(self, b, tolerance, names or {}, exclude, steps, attempts)

    def tensor(self, name: str, *, step: int, kind: str = "grad", **which: Any) -> np.ndarray:
        """A whole tensor that the run saved, joined across shards.

        `which` may give `slot`, `call`, `attempt`, `directions`, and `rank` for one rank's own.
        """
        from distprobe.analysis.tensors import load_tensor

        return load_tensor(self.folder, name, step=step, kind=kind, **which)

    def coverage(self) -> list[Coverage]:
        """For each attempt, how far each rank got."""
        merged = self._merged
        return [
            with_last_tensors(c, self._connection, self.folder, merged.files)
            for c in merged.coverage
        ]

    @property
    def unreadable(self) -> dict[str, str]:
        """The files under shards/ that were left out, each with what is wrong with it."""
        return {f"shards/{file.path}": file.problem for file in self._merged.files if file.problem}

    def unchecked_checkpoints(self) -> list[str]:
        """The paths that the job saved to and that `distprobe merge` has not read since."""
        found = self.sql(
            "SELECT slot FROM summary s ANTI JOIN checkpoints c"
            " ON (c.checkpoint, c.attempt, c.step) = (s.slot, s.attempt, s.step)"
            " WHERE kind = 'saved_param' GROUP BY slot ORDER BY min((attempt, step)), slot"
        )
        return list(found["slot"].to_pylist())


def read_run(path: str | Path) -> Run:
    """`open_run` for commands, which report unreadable files in their own way."""
    folder = open_folder(path)
    if os.access(folder.root, os.W_OK):
        # A full disk is as good as a read-only one.
        with suppress(OSError):
            return Run(folder, update_summary(folder))
    scratch = Path(tempfile.mkdtemp(prefix="distprobe-"))
    try:
        run = Run(folder, update_summary(folder, into=scratch))
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    weakref.finalize(run, shutil.rmtree, scratch, ignore_errors=True)
    return run


def open_run(path: str | Path) -> Run:
    """The run at `path`, finished or live, with its summary brought up to date."""
    run = read_run(path)
    if unreadable := run.unreadable:
        name, problem = next(iter(unreadable.items()))
        more = f" and {len(unreadable) - 1} more" if len(unreadable) > 1 else ""
        warnings.warn(f"{path}: left out {name} (it {problem}){more}", DistprobeWarning, 2)
    return run
