"""Summarises batches of steps, alone or shared out among the ranks of a merge job.

Ranks talk only through files. Rank 0 takes a batch that another rank has finished, waits for one
that a living rank is working on, and does any other itself, so no rank can hang or fail the merge.
"""

import fcntl
import hashlib
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from distprobe.analysis.coverage import Coverage, MissingRange, logs_own_loss, missing_ranges
from distprobe.analysis.database import connect, fetch, literal, n_threads, read_sql
from distprobe.analysis.inventory import ShardFile, select_shards
from distprobe.analysis.ledger import REVISION, Batch
from distprobe.format.atomic import atomic_path
from distprobe.format.folder import RunFolder

_PARTS = ".merging"
# Batches that run at once hold no more than one of this many ranks would.
_RANKS_AT_ONCE = 64
_BUCKETS = ", ".join(f"sum(terms[start + {k}] + grid - grid)" for k in range(1, 65))


@dataclass(frozen=True)
class Work:
    """What a merge reads, and how many ranks do it."""

    folder: RunFolder
    files: list[ShardFile]
    coverage: list[Coverage]
    world_size: int = 1


def _select_missing(work: Work, batch: Batch) -> str:
    """A query for the `MissingRange`s of the ranks in `batch`."""
    coverage = next(each for each in work.coverage if each.attempt == batch.attempt)
    rows = ["(NULL::INTEGER, NULL::BIGINT, NULL::BIGINT, NULL::VARCHAR[])"] + [
        f"({rank}, {first}, {last}, [{', '.join(map(literal, kinds))}])"
        for rank, first, last, kinds in missing_ranges(coverage)
        if first <= batch.last_step
    ]
    columns = ", ".join(MissingRange._fields)
    return f"FROM (VALUES {', '.join(rows)}) t({columns}) WHERE rank IS NOT NULL"


def select_batch(folder: RunFolder, files: list[ShardFile], batch: Batch) -> str:
    """A query for the shard rows of `batch`, which opens only the files that may hold some."""
    rows = select_shards(folder, (file for file in files if file.holds(*batch)), row_id=True)
    steps = f"step BETWEEN {batch.first_step} AND {batch.last_step}"
    return f"FROM ({rows}) WHERE attempt = {batch.attempt} AND {steps}"


def _select_counted(work: Work, batch: Batch) -> str:
    """`select_batch`, less the losses that a probe worked out in a job that logs its own."""
    rows = select_batch(work.folder, work.files, batch)
    if any(logs_own_loss(each) for each in work.coverage if each.attempt == batch.attempt):
        return f"{rows} AND (kind IS DISTINCT FROM 'logged' OR module_type IS NULL)"
    return rows


def _summarise(work: Work, batch: Batch, among: int = 1) -> pa.Table:
    script = (
        f"CREATE VIEW batch AS {_select_counted(work, batch)};"
        f"CREATE TABLE missing_ranges AS {_select_missing(work, batch)};"
        + read_sql("choose")
        + read_sql("summary").replace("{buckets}", _BUCKETS)
    )
    try:
        with connect(among) as connection:
            return fetch(connection, script)
    except duckdb.OutOfMemoryException:
        # Lists cannot spill, and long sketches or many pipeline stages make more than planned for.
        if batch.first_step < batch.last_step:
            retries = [(half, among) for half in batch.halves()]
        elif among > 1:
            # One step cannot be halved, but it can have all the memory to itself.
            retries = [(batch, 1)]
        else:
            raise
    return pa.concat_tables(_summarise(work, *retry) for retry in retries)


def _side_by_side(work: Work, batches: list[Batch]) -> Iterator[pa.Table]:
    """Summarise several batches at once, since DuckDB uses one thread on a batch of few ranks."""
    n_ranks = max((len(each.ranks) for each in work.coverage), default=1)
    among = max(1, min(n_threads(), len(batches), _RANKS_AT_ONCE // max(n_ranks, 1)))
    if among == 1:
        yield from (_summarise(work, batch) for batch in batches)
        return
    with ThreadPoolExecutor(among) as pool:
        running: deque[Future[pa.Table]] = deque()
        for batch in batches:
            running.append(pool.submit(_summarise, work, batch, among))
            if len(running) > among:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _part(work: Work, batch: Batch) -> Path:
    """The file for a batch's summary, named by a hash of all its inputs.

    Ranks that saw different shards therefore never take each other's results.
    """
    files = [(file.path, file.size, file.mtime_ns) for file in work.files if file.holds(*batch)]
    own_loss = [each.attempt for each in work.coverage if logs_own_loss(each)]
    inputs = repr((REVISION, batch, files, own_loss, _select_missing(work, batch)))
    return work.folder.root / _PARTS / hashlib.sha256(inputs.encode()).hexdigest()


@contextmanager
def _claimed(part: Path, *, wait: bool) -> Iterator[bool]:
    part.parent.mkdir(exist_ok=True)
    with part.with_suffix(".lock").open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            ours = True
        except OSError as error:
            # Where the file system has no locks, the worst case is work done twice.
            ours = not isinstance(error, BlockingIOError)
        yield ours


def do_share(work: Work, batches: list[Batch]) -> None:
    """Leave the summaries of `batches` for rank 0, which removes them once it is done."""
    for batch in batches:
        part = _part(work, batch)
        with suppress(OSError), _claimed(part, wait=False) as ours:
            if ours and not part.exists() and not part.with_suffix(".done").exists():
                table = _summarise(work, batch)
                with atomic_path(part) as path, pa.ipc.new_file(str(path), table.schema) as writer:
                    writer.write_table(table)


def summarise(work: Work, batches: list[Batch]) -> Iterator[pa.Table]:
    """The summary of each batch, in order."""
    if work.world_size == 1:
        yield from _side_by_side(work, batches)
        return
    do_share(work, batches[:: work.world_size])
    for batch in batches:
        part, table = _part(work, batch), None
        with suppress(OSError), _claimed(part, wait=True):
            if part.exists():
                table = pa.ipc.open_file(part.read_bytes()).read_all()
            else:
                part.with_suffix(".done").touch()
        yield _summarise(work, batch) if table is None else table


def clear_parts(folder: RunFolder) -> None:
    """Remove what the ranks of this or an earlier merge left for each other."""
    shutil.rmtree(folder.root / _PARTS, ignore_errors=True)
