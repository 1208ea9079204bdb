"""DuckDB connections with bounded memory, and views over a run's Parquet files."""

import os
import re
import tempfile
import uuid
import weakref
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any, BinaryIO

import duckdb
import pyarrow as pa

from distprobe.analysis.machine import memory_mb, scratch_folder

Connection = duckdb.DuckDBPyConnection

# Each thread holds a row group's buffers, so a large node's default would break the limit.
MAX_THREADS = 8
_MB_PER_THREAD = 250

_TYPES = {
    pa.bool_(): "BOOLEAN",
    pa.int16(): "SMALLINT",
    pa.int32(): "INTEGER",
    pa.int64(): "BIGINT",
    pa.float32(): "FLOAT",
    pa.float64(): "DOUBLE",
    pa.string(): "VARCHAR",
    pa.timestamp("us", tz="UTC"): "TIMESTAMPTZ",
}


def n_threads() -> int:
    # Not Arrow's count, which torchrun's OMP_NUM_THREADS=1 would hold at one.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min(MAX_THREADS, cores or 1, memory_mb() // _MB_PER_THREAD))


def connect(among: int = 1) -> Connection:
    """An in-memory database that spills outside the run and never downloads an extension.

    `among` is how many connections will be open at once and share the memory and the threads.
    """
    connection = duckdb.connect(
        config={
            "memory_limit": f"{memory_mb() // among}MB",
            "threads": -(-n_threads() // among),
            "temp_directory": str(scratch_folder() / f"distprobe-{uuid.uuid4().hex}"),
            "autoinstall_known_extensions": False,
            # The summary is replaced under its readers, at times within one tick of the clock.
            "enable_external_file_cache": False,
            # DuckDB looks for Ctrl-C only between tasks, and one task can be the whole query.
            "scheduler_process_partial": True,
        }
    )
    connection.execute("SET enable_progress_bar = false; SET python_enable_replacements = false")
    return connection


@cache
def read_sql(name: str) -> str:
    """The text of `name`.sql in this package."""
    return resources.files(__package__).joinpath(f"{name}.sql").read_text(encoding="utf-8")


def literal(text: str) -> str:
    """`text` as an SQL string."""
    return "'" + text.replace("'", "''").replace("\0", "' || chr(0) || '") + "'"


def identifier(name: str) -> str:
    """`name` as an SQL column name."""
    return '"' + name.replace('"', '""') + '"'


def _type(kind: pa.DataType) -> str:
    return f"{_type(kind.value_type)}[]" if pa.types.is_list(kind) else _TYPES[kind]


@cache
def _links() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="distprobe-")


def _glob(path: Path) -> str:
    """A glob for this file alone: DuckDB reads every path as one."""
    if re.search(r"[\\\ud800-\udfff]", str(path)):
        # It splits globs at backslashes, and takes only UTF-8.
        link = Path(_links().name, uuid.uuid4().hex)
        link.symlink_to(path)
        path = link
    return re.sub(r"[*?\[]", r"[\g<0>]", str(path))


class HeldFile:
    """Keeps a file open, so that `path` reads the same bytes even after a merge replaces it.

    DuckDB opens a file again for each query, and even between its footer and its rows.
    """

    def __init__(self, handle: BinaryIO, name: Path) -> None:
        descriptor = os.dup(handle.fileno())
        weakref.finalize(self, os.close, descriptor)
        own = Path("/proc/self/fd", str(descriptor))
        self.name, self.path = name, own if own.exists() else name


def select_files(
    paths: Iterable[Path], columns: Sequence[str], schema: pa.Schema, extra: str = ""
) -> str:
    """A query over Parquet files that all have `columns`.

    It selects `schema`'s columns, as nulls where the files lack them, and then any others.
    """
    selected = [
        f"{identifier(field.name) if field.name in columns else 'NULL'}::{_type(field.type)}"
        f" AS {identifier(field.name)}"
        for field in schema
    ]
    selected += [identifier(name) for name in columns if name not in schema.names]
    globs = ", ".join(literal(_glob(path)) for path in paths)
    # Without the flag, `key=value` in a path would become a column.
    source = f"FROM read_parquet([{globs}], hive_partitioning = false)" if globs else "WHERE false"
    return f"SELECT {', '.join(selected)}{extra} {source}"


def fetch(connection: Connection, query: str, params: Any = None) -> pa.Table:
    """The result of the last statement in `query`."""
    result = connection.sql(query, params=params)
    return pa.table({}) if result is None else result.to_arrow_table()
