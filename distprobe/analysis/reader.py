"""A run as the commands and analyses read it: SQL over its tables, and its ranks' records."""

import copy
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.analysis.coverage import FIRST_STEP, Coverage, with_last_tensors
from distprobe.analysis.database import (
    Connection,
    HeldFile,
    connect,
    fetch,
    literal,
    read_sql,
    select_files,
)
from distprobe.analysis.inventory import check_footer, select_shards
from distprobe.analysis.ledger import Batch
from distprobe.analysis.machine import out_of_memory, scratch_folder
from distprobe.analysis.segments import select_segments
from distprobe.analysis.summary import Merged, last_summary, update_summary
from distprobe.format.checked_files import changed_checkpoints, read_checked_files
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder, open_folder
from distprobe.format.schema import CHECKPOINTS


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

    def __init__(self, folder: RunFolder, merged: Merged, scratch: "Scratch | None" = None) -> None:
        self.folder = folder
        # Keeps the folder that `merged` may be in.
        self._scratch = scratch
        self.merged = merged
        self._window: Batch | None = None
        self._shards_from = FIRST_STEP
        self._checked = None
        with suppress(OSError), folder.checkpoint_table.open("rb") as handle:
            self._checked = HeldFile(handle, folder.checkpoint_table)
        # The checkpoints that have changed since they were checked, each with how.
        self.changed = _changed_since_merge(self._checked, folder)

    def fork(self, window: Batch | None = None, shards_from: int = FIRST_STEP) -> "Reader":
        """The same run on a connection of its own, with only the steps of `window` if given.

        The shards, which cost far more to read than the summary, may begin at a later step.
        """
        other = copy.copy(self)
        vars(other).pop("_connection", None)
        other._window, other._shards_from = window, shards_from
        return other

    def _select_steps(self) -> tuple[str, str]:
        """The queries for the shards and for the summary."""
        window, merged = self._window, self.merged
        summary = select_segments(merged.segments, window)
        if window is None:
            return select_shards(self.folder, merged.files), summary
        later = window._replace(first_step=max(window.first_step, self._shards_from))
        shards = select_shards(self.folder, (file for file in merged.files if file.holds(*later)))
        steps = "FROM ({}) WHERE attempt = {} AND step BETWEEN {} AND {}"
        return steps.format(shards, *later), steps.format(summary, *window)

    @cached_property
    def _connection(self) -> Connection:
        # Making the views reads every step's number, which a look at a window must not pay for.
        checkpoints = _select_table(self._checked, CHECKPOINTS, self.folder.run_id)
        queries = (*self._select_steps(), _without_stale_matches(checkpoints, self.changed))
        tables = zip(("shards", "summary", "checkpoints"), queries, strict=True)
        views = "".join(f"CREATE VIEW {name} AS {query};" for name, query in tables)
        connection = connect()
        connection.execute(views + read_sql("views"))
        return connection

    def sql(self, query: str, params: Any = None) -> pa.Table:
        try:
            query.encode()
            if not self._connection.extract_statements(query):
                raise ConfigError("the query is empty; try: SELECT * FROM summary LIMIT 5")
            return fetch(self._connection, query, params)
        except duckdb.OutOfMemoryException:
            raise InputError(f"the query failed: {out_of_memory()}") from None
        except (duckdb.Error, OSError, UnicodeError, pa.ArrowException) as error:
            raise InputError(f"the query failed: {error}") from None

    def interrupt(self) -> None:
        """Stop the query that another thread is running, which then gets KeyboardInterrupt."""
        if connection := vars(self).get("_connection"):
            connection.interrupt()

    def coverage(self) -> list[Coverage]:
        """For each attempt, how far each rank got."""
        merged = self.merged
        return [with_last_tensors(c, self.sql, self.folder, merged.files) for c in merged.coverage]

    @property
    def unreadable(self) -> dict[str, str]:
        """The files under shards/ that were left out, each with what is wrong with it."""
        return {f"shards/{file.path}": file.problem for file in self.merged.files if file.problem}

    def left_out(self) -> list[str]:
        """A line if the summary is behind the shards, and one for each `unreadable` file."""
        lines = [f"left out {path}: it {problem}" for path, problem in self.unreadable.items()]
        return [self.merged.behind, *lines] if self.merged.behind else lines

    def unchecked_checkpoints(self) -> list[str]:
        """The paths that were saved to, or changed, since `distprobe merge` last read them."""
        found = self.sql(
            "SELECT slot FROM summary s"
            " ANTI JOIN (SELECT unnest(coalesce(saved_as, [checkpoint])) AS slot, attempt, step"
            " FROM checkpoints) c USING (slot, attempt, step)"
            " WHERE kind = 'saved_param' GROUP BY slot ORDER BY min((attempt, step)), slot"
        )
        return list(dict.fromkeys([*found["slot"].to_pylist(), *self.changed]))


class Scratch:
    """A temporary folder for what cannot be written in a run. It is made when first needed."""

    @cached_property
    def path(self) -> Path:
        path = Path(tempfile.mkdtemp(prefix="distprobe-", dir=scratch_folder()))
        weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        return path


def _updated(folder: RunFolder, scratch: Scratch) -> Merged | None:
    if os.access(folder.root, os.W_OK):
        # A full disk is as good as a read-only one.
        with suppress(OSError):
            return update_summary(folder, whole=False)
    cache = folder.root
    try:
        cache = scratch.path
        return update_summary(folder, whole=False, into=cache)
    except OSError as error:
        return last_summary(folder, cache, error)


def read_run(path: str | Path, scratch: Scratch | None = None) -> Reader:
    """The run at `path`, with its summary brought up to date.

    To look at a read-only run again and again, give the same `scratch` each time.
    """
    folder, scratch = open_folder(path), scratch or Scratch()
    merged = _updated(folder, scratch)
    assert merged is not None
    return Reader(folder, merged, scratch)
