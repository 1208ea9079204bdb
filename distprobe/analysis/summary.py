"""Brings summary.parquet up to date with the shards, reading only the steps that changed."""

import heapq
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.analysis.batches import Work, clear_parts, do_share, select_batch, summarise
from distprobe.analysis.coverage import Coverage, Records, measure_coverage, read_records
from distprobe.analysis.database import HeldFile, connect, fetch, read_sql, select_files
from distprobe.analysis.inventory import (
    ShardFile,
    check_footer,
    integers,
    select_shards,
    take_inventory,
)
from distprobe.analysis.ledger import (
    Batch,
    Ledger,
    make_ledger,
    read_ledger,
    stale_batches,
    write_ledger,
)
from distprobe.format.atomic import atomic_path, clear_abandoned
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder
from distprobe.format.schema import SUMMARY, parquet_options
from distprobe.format.version import footer

_ROW_GROUP = 32_768


@dataclass(frozen=True)
class Merged:
    """A summary file, and what it was made from."""

    summary: HeldFile
    files: list[ShardFile]
    coverage: list[Coverage]


@dataclass(frozen=True)
class _Earlier:
    """The summary that is there. The open file stays whole even if another merge replaces it."""

    held: HeldFile
    file: pq.ParquetFile
    status: os.stat_result
    ledger: Ledger


def _open_earlier(folder: RunFolder, stack: ExitStack) -> _Earlier | None:
    with suppress(OSError, ValueError, pa.ArrowException):
        handle = stack.enter_context(folder.summary.open("rb"))
        file, status = pq.ParquetFile(handle), os.fstat(handle.fileno())
        if check_footer(file, folder.summary, folder.run_id):
            return _Earlier(
                HeldFile(handle, folder.summary), file, status, read_ledger(folder.root, status)
            )
    return None


def _conformed(table: pa.Table) -> pa.Table:
    columns = [
        table[f.name].cast(f.type) if f.name in table.column_names else pa.nulls(len(table), f.type)
        for f in SUMMARY
    ]
    return pa.Table.from_arrays(columns, schema=SUMMARY)


def _steps(table: pa.Table) -> Iterator[tuple[tuple[int, int], pa.Table]]:
    """The rows of each attempt and step of a table that is in their order."""
    if table:
        attempts, steps = integers(table["attempt"]), integers(table["step"])
        edges = [0, *(np.flatnonzero(np.diff(attempts) | np.diff(steps)) + 1).tolist(), len(table)]
        for start, end in pairwise(edges):
            yield (int(attempts[start]), int(steps[start])), table.slice(start, end - start)


def _earlier_rows(earlier: _Earlier | None, path: Path) -> Iterator[pa.Table]:
    try:
        for batch in earlier.file.iter_batches(_ROW_GROUP) if earlier else ():
            yield pa.Table.from_batches([batch])
    except (OSError, pa.ArrowException):
        raise InputError(f"{path} is damaged; delete it, and it will be made again") from None


def _interleaved(old: Iterable[pa.Table], new: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Each step's new rows, or its old ones if there are none, as when its shards were deleted."""
    kept = (pair for table in old for pair in _steps(_conformed(table)))
    fresh = (pair for table in new for pair in _steps(_conformed(table)))
    replaced = None
    for key, is_old, rows in heapq.merge(
        ((key, False, rows) for key, rows in fresh),
        ((key, True, rows) for key, rows in kept),
        key=lambda item: item[:2],
    ):
        if not is_old:
            replaced = key
        if not is_old or key != replaced:
            yield rows


def _write(path: Path, run_id: str, tables: Iterable[pa.Table]) -> None:
    schema = SUMMARY.with_metadata(footer(run_id))
    with path.open("wb") as file:
        with pq.ParquetWriter(file, schema, **parquet_options(SUMMARY)) as writer:
            pending, rows = [], 0
            for table in tables:
                pending.append(table)
                rows += len(table)
                if rows >= _ROW_GROUP:
                    writer.write_table(pa.concat_tables(pending).combine_chunks())
                    pending, rows = [], 0
            if pending:
                writer.write_table(pa.concat_tables(pending).combine_chunks())
        # It may be all that is left of the run: a node's crash must not leave it half on disk.
        file.flush()
        os.fsync(file.fileno())


def _read_through(folder: RunFolder, file: ShardFile) -> ShardFile:
    """Read every value of the file, since damage inside it does not show in its footer."""
    sound = replace(file, problem="")
    rows = select_shards(folder, [sound])
    try:
        with connect() as connection:
            connection.execute(
                f"SELECT max(hash(s)), max(('0x' || fingerprint)::UBIGINT) FROM ({rows}) s"
            ).fetchall()
    except (duckdb.Error, UnicodeError):
        return replace(file, problem="is damaged inside")
    return sound


def _update(work: Work, earlier: _Earlier | None, target: Path, rank: int) -> Merged | None:
    folder, ledger = work.folder, make_ledger(work.files, work.coverage)
    batches = stale_batches(earlier.ledger if earlier else Ledger(), ledger, work.world_size)
    if rank:
        do_share(work, batches[rank :: work.world_size])
        return None
    if batches or not earlier:
        rows = _interleaved(_earlier_rows(earlier, folder.summary), summarise(work, batches))
        with atomic_path(target) as temporary:
            _write(temporary, folder.run_id, rows)
            with temporary.open("rb") as handle:
                held, status = HeldFile(handle, target), temporary.stat()
        write_ledger(target.parent, ledger, status)
        clear_parts(folder)
        return Merged(held, work.files, work.coverage)
    if ledger != earlier.ledger:
        write_ledger(target.parent, ledger, earlier.status)
    return Merged(earlier.held, work.files, work.coverage)


def update_summary(
    folder: RunFolder, *, into: Path | None = None, rank: int = 0, world_size: int = 1
) -> Merged | None:
    """Make the summary current. If it has to change, it is written in the run or else `into`.

    Rank 0 writes it. Any other rank does its share of the steps, leaves them for rank 0 and
    gets None.
    """
    target = into / folder.summary.name if into else folder.summary

    def merge(records: Records, files: list[ShardFile]) -> Merged | None:
        work = Work(folder, files, measure_coverage(records, files), world_size)
        return _update(work, earlier, target, rank)

    if rank == 0 and into is None:
        clear_abandoned(folder.root)
        clear_abandoned(folder.manifests)
    with ExitStack() as stack:
        earlier = _open_earlier(folder, stack)
        records = read_records(folder)
        files = take_inventory(folder, earlier.ledger.files if earlier else [])
        # What looked like damage may have been the file system's passing fault.
        files = [_read_through(folder, f) if f.spans and f.problem else f for f in files]
        try:
            return merge(records, files)
        except (duckdb.Error, UnicodeError) as error:
            checked = [_read_through(folder, file) if file.usable else file for file in files]
            if checked == files:
                raise InputError(f"cannot merge {folder.root}: {error}") from error
        return merge(records, checked)


def live_fingerprints(folder: RunFolder, merged: Merged) -> pa.Table | None:
    """What the ranks held at each checkpoint (see saved.sql), or None if no shard says."""
    summary, tables = select_files([merged.summary.path], SUMMARY.names[:3], SUMMARY), []
    with connect() as connection:
        saves = f"SELECT DISTINCT attempt, step FROM ({summary}) WHERE kind = 'saved_param'"
        for attempt, step in sorted(connection.execute(saves).fetchall()):
            rows = select_batch(folder, merged.files, Batch(attempt, step, step))
            connection.execute(f"CREATE OR REPLACE VIEW shards AS {rows}")
            tables.append(fetch(connection, read_sql("saved")))
    return pa.concat_tables(tables) if any(tables) else None
