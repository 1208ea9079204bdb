"""The files that hold a run's summary: summary.parquet, and the segments that readers add to it.

Writing a long run's summary again for a few more steps would take minutes, so a reader writes them
to a file of their own. Each file holds whole steps, and a later file's step replaces an earlier
one's. `distprobe merge` folds all of them into summary.parquet.
"""

import heapq
import os
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.analysis.database import HeldFile, select_files
from distprobe.analysis.inventory import check_footer, integers
from distprobe.analysis.ledger import Batch, Segment
from distprobe.format.atomic import atomic_path, clear_abandoned
from distprobe.format.errors import InputError
from distprobe.format.schema import SUMMARY, parquet_options
from distprobe.format.version import footer

FOLDER = ".segments"
# A reader writes a file of fewer rows again with the new ones, in a fraction of a second.
SMALL_ROWS = 20_000
# It also folds files of like size, which keeps them few, while that takes no more than seconds.
LARGE_ROWS = 500_000
_MOST_REPLACED = 10_000
_ROW_GROUP = 32_768
# A segment that no ledger lists may be one that another reader is just about to list.
_ORPHANED_AFTER = 3600.0


@dataclass(frozen=True)
class OpenSegment:
    """A file of the summary. It stays whole even if another merge replaces or deletes it."""

    segment: Segment
    held: HeldFile
    columns: tuple[str, ...]
    status: os.stat_result

    @property
    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(self.status, self.held.name.stat())
        except OSError:
            return False


def open_segment(path: Path, run_id: str, segment: Segment | None = None) -> OpenSegment | None:
    """The file at `path`, or None if it is absent or is not distprobe's."""
    with suppress(OSError, ValueError, pa.ArrowException), path.open("rb") as handle:
        file = pq.ParquetFile(handle)
        if check_footer(file, path, run_id):
            return OpenSegment(
                segment or Segment(path.name, file.metadata.num_rows),
                HeldFile(handle, path),
                tuple(file.schema_arrow.names),
                os.fstat(handle.fileno()),
            )
    return None


def select_segments(segments: Sequence[OpenSegment], window: Batch | None = None) -> str:
    """A query for the summary. With `window`, it leaves out the files that have no such step."""
    queries = []
    for each in segments:
        if window is None or each.segment.steps is None or each.segment.overlap(window):
            rows = select_files([each.held.path], each.columns, SUMMARY)
            replaced = " OR ".join(
                f"attempt = {attempt} AND step IN ({', '.join(map(str, steps))})"
                for attempt, steps in each.segment.replaced
            )
            queries.append(f"FROM ({rows}) WHERE NOT ({replaced})" if replaced else rows)
    return " UNION ALL ".join(f"({query})" for query in queries) or select_files([], [], SUMMARY)


def n_kept(segments: Sequence[Segment], stale: Sequence[Batch]) -> int:
    """How many of the first files a reader leaves as they are, when it adds the `stale` steps."""
    rows = [each.rows for each in segments]
    kept = len(rows) - bool(rows and rows[-1] < SMALL_ROWS)
    alike = len(rows) - 1
    while alike > 0 and rows[alike - 1] <= min(2 * (n := sum(rows[alike:])), LARGE_ROWS - n):
        kept = alike = alike - 1
    for index, each in enumerate(segments[:kept]):
        if each.steps is None:
            return index
        replaced = sum(map(each.overlap, stale)) + sum(len(steps) for _, steps in each.replaced)
        if replaced > min(_MOST_REPLACED, sum(map(each.overlap, each.steps)) / 2):
            return index
    return kept


def _conformed(table: pa.Table) -> pa.Table:
    columns = [
        table[f.name].cast(f.type) if f.name in table.column_names else pa.nulls(len(table), f.type)
        for f in SUMMARY
    ]
    return pa.Table.from_arrays(columns, schema=SUMMARY)


_Step = tuple[tuple[int, int], pa.Table]


def _steps(tables: Iterable[pa.Table]) -> Iterator[_Step]:
    """The rows of each attempt and step of tables that are in their order."""
    for table in map(_conformed, filter(None, tables)):
        attempts, steps = integers(table["attempt"]), integers(table["step"])
        edges = [0, *(np.flatnonzero(np.diff(attempts) | np.diff(steps)) + 1).tolist(), len(table)]
        for start, end in pairwise(edges):
            yield (int(attempts[start]), int(steps[start])), table.slice(start, end - start)


def _rows(segment: OpenSegment) -> Iterator[pa.Table]:
    try:
        with segment.held.path.open("rb") as handle:
            for batch in pq.ParquetFile(handle).iter_batches(_ROW_GROUP):
                yield pa.Table.from_batches([batch])
    except (OSError, pa.ArrowException):
        name = segment.held.name
        raise InputError(f"{name} is damaged; delete it, and it will be made again") from None


def _newest(sources: Sequence[Iterable[pa.Table]]) -> Iterator[_Step]:
    """Each step from the last source that has it. So steps outlive their shards."""

    def aged(
        age: int, tables: Iterable[pa.Table]
    ) -> Iterator[tuple[tuple[int, int], int, pa.Table]]:
        return ((key, age, rows) for key, rows in _steps(tables))

    taken = None
    streams = [aged(age, tables) for age, tables in enumerate(reversed(sources))]
    for key, age, rows in heapq.merge(*streams, key=lambda item: item[:2]):
        if taken is None or taken[0] != key:
            taken = key, age
        if taken[1] == age:
            yield key, rows


def _write(path: Path, run_id: str, steps: Iterable[_Step]) -> dict[int, list[int]]:
    """Returns the steps that were written, in order, by attempt."""
    schema, written = SUMMARY.with_metadata(footer(run_id)), defaultdict(list)
    with path.open("wb") as file:
        with pq.ParquetWriter(file, schema, **parquet_options(SUMMARY)) as writer:
            pending, rows = [], 0
            for (attempt, step), table in steps:
                written[attempt].append(step)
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
    return written


def _without(earlier: OpenSegment, written: dict[int, list[int]]) -> OpenSegment:
    replaced = defaultdict(
        set, {attempt: set(steps) for attempt, steps in earlier.segment.replaced}
    )
    for attempt, first, last in earlier.segment.steps or ():
        replaced[attempt] |= {step for step in written.get(attempt, ()) if first <= step <= last}
    listed = tuple((attempt, tuple(sorted(steps))) for attempt, steps in replaced.items() if steps)
    return replace(earlier, segment=replace(earlier.segment, replaced=listed))


def new_path(cache: Path) -> Path:
    """A name for a segment under `cache`."""
    (cache / FOLDER).mkdir(exist_ok=True)
    return cache / FOLDER / f"{uuid.uuid4().hex}.parquet"


def add_steps(
    segments: Sequence[OpenSegment], kept: int, new: Iterable[pa.Table], target: Path, run_id: str
) -> list[OpenSegment]:
    """Write all but the first `kept` files to `target`, with the `new` rows."""
    with atomic_path(target) as temporary:
        written = _write(temporary, run_id, _newest([*map(_rows, segments[kept:]), new]))
        with temporary.open("rb") as handle:
            rows = pq.ParquetFile(handle).metadata.num_rows
            held, status = HeldFile(handle, target), temporary.stat()
    steps = tuple(Batch(attempt, own[0], own[-1]) for attempt, own in written.items())
    added = OpenSegment(Segment(target.name, rows, steps), held, tuple(SUMMARY.names), status)
    return [*(_without(each, written) for each in segments[:kept]), added]


def clear_unlisted(cache: Path, listed: Sequence[OpenSegment], ours: Sequence[OpenSegment]) -> None:
    """Delete the segments under `cache` that are not `listed`, if they are `ours` or are old."""
    wanted, known = ({each.segment.name for each in group} for group in (listed, ours))
    clear_abandoned(cache / FOLDER)
    for path in (cache / FOLDER).glob("*.parquet"):
        with suppress(OSError):
            if path.name not in wanted:
                if path.name in known or time.time() - path.stat().st_mtime > _ORPHANED_AFTER:
                    path.unlink()
