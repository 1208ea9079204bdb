"""A run as the commands and analyses read it: SQL over its tables, and its ranks' records."""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.analysis.coverage import Coverage, with_last_tensors
from distprobe.analysis.database import HeldFile, connect, fetch, literal, read_sql, select_files
from distprobe.analysis.inventory import check_footer, select_shards
from distprobe.analysis.summary import Merged, update_summary
from distprobe.format.checked_files import changed_checkpoints, read_checked_files
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder, open_folder
from distprobe.format.schema import CHECKPOINTS, SUMMARY


def _select_table(held: HeldFile | None, schema: pa.Schema, run_id: str) -> str:
    """A query for one Parquet file, which gives no rows if the file is absent or unreadable."""
    if held is not None:
        with suppress(OSError, ValueError, pa.ArrowException), held.path.open("rb") as handle:
            file = pq.ParquetFile(handle)
            check_footer(file, held.name, run_id)
            return select_files([held.path], file.schema_arrow.names, schema)
    return select_files([], [], schema)


def _changed_since_merge(held: HeldFile | None, folder: RunFolder) -> dict[str, str]:
    if held is not None:
        with suppress(OSError, ValueError, pa.ArrowException), held.path.open("rb") as handle:
            checked = read_checked_files(pq.ParquetFile(handle), folder.root)
            return changed_checkpoints(checked, folder.root)
    return {}


def _without_stale_matches(query: str, changed: dict[str, str]) -> str:
    """The checkpoint table, with no match left for a checkpoint that changed after the merge."""
    if not changed:
        return query
    cases = " ".join(f"WHEN {literal(k)} THEN {literal(v)}" for k, v in changed.items())
    reason = f"CASE checkpoint {cases} END"
    stale = f"coalesce(matches_live, weights_step IS NOT NULL) AND {reason} IS NOT NULL"
    return (
        f"SELECT * REPLACE (if({stale}, NULL, matches_live) AS matches_live,"
        f" if({stale}, NULL, weights_step) AS weights_step,"
        f" if({stale}, {reason}, unmatched) AS unmatched) FROM ({query})"
    )


class Reader:
    """A run as it was when it was opened. `Run` is the part of this that users get."""

    def __init__(self, folder: RunFolder, merged: Merged) -> None:
        self.folder = folder
        self._merged = merged
        self._connection = connect()
        self._checked = None
        with suppress(OSError), folder.checkpoint_table.open("rb") as handle:
            self._checked = HeldFile(handle, folder.checkpoint_table)
        self._changed = _changed_since_merge(self._checked, folder)
        checkpoints = _select_table(self._checked, CHECKPOINTS, folder.run_id)
        tables = {
            "shards": select_shards(folder, merged.files),
            "summary": _select_table(merged.summary, SUMMARY, folder.run_id),
            "checkpoints": _without_stale_matches(checkpoints, self._changed),
        }
        views = "".join(f"CREATE VIEW {name} AS {query};" for name, query in tables.items())
        self.sql(views + read_sql("views"))

    def sql(self, query: str, params: Any = None) -> pa.Table:
        try:
            query.encode()
            if not self._connection.extract_statements(query):
                raise ConfigError("the query is empty; try: SELECT * FROM summary LIMIT 5")
            return fetch(self._connection, query, params)
        except (duckdb.Error, OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"the query failed: {error}") from None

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

    def left_out(self) -> list[str]:
        """`unreadable`, as a line for each file."""
        return [f"left out {path}: it {problem}" for path, problem in self.unreadable.items()]

    def unchecked_checkpoints(self) -> list[str]:
        """The paths that were saved to, or changed, since `distprobe merge` last read them."""
        found = self.sql(
            "SELECT slot FROM summary s"
            " ANTI JOIN (SELECT unnest(coalesce(saved_as, [checkpoint])) AS slot, attempt, step"
            " FROM checkpoints) c USING (slot, attempt, step)"
            " WHERE kind = 'saved_param' GROUP BY slot ORDER BY min((attempt, step)), slot"
        )
        return list(dict.fromkeys([*found["slot"].to_pylist(), *self._changed]))


def _read(folder: RunFolder, into: Path | None = None) -> Reader:
    merged = update_summary(folder, into=into)
    assert merged is not None
    return Reader(folder, merged)


def read_run(path: str | Path) -> Reader:
    """The run at `path`, with its summary brought up to date."""
    folder = open_folder(path)
    if os.access(folder.root, os.W_OK):
        # A full disk is as good as a read-only one.
        with suppress(OSError):
            return _read(folder)
    scratch = Path(tempfile.mkdtemp(prefix="distprobe-"))
    try:
        run = _read(folder, scratch)
    except BaseException:
        shutil.rmtree(scratch, ignore_errors=True)
        raise
    weakref.finalize(run, shutil.rmtree, scratch, ignore_errors=True)
    return run
