"""What the summary was made from, and so which steps a merge has to read again."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from distprobe.analysis.coverage import FIRST_STEP, LAST_STEP, Coverage, logs_own_loss
from distprobe.analysis.inventory import ShardFile, Span, spans_by_attempt
from distprobe.format.atomic import atomic_path

# The ledger is a cache: with any other revision, or none, the merge reads everything again.
# Raise this when the ledger's layout or the summary's rules change.
REVISION = 2
NAME = ".merged.json"
# A batch is merged at once. The first bound is on rows read, the second on rows made.
BATCH_ROWS = 10_000_000
BATCH_ROWS_PER_RANK = 50_000


class Batch(NamedTuple):
    """Steps of one attempt, ends included."""

    attempt: int
    first_step: int
    last_step: int

    def halves(self) -> tuple["Batch", "Batch"]:
        middle = (self.first_step + self.last_step) // 2
        return self._replace(last_step=middle), self._replace(first_step=middle + 1)


@dataclass(frozen=True)
class Segment:
    """One file of the summary."""

    name: str
    rows: int
    # Its first and last step of each attempt, or None if they are not known.
    steps: tuple[Batch, ...] | None = None
    # For some attempts, the steps that are to be taken from a later file.
    replaced: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def overlap(self, batch: Batch) -> int:
        """How many of the step numbers in `batch` lie within this file's."""
        return sum(
            max(0, min(last, batch.last_step) - max(first, batch.first_step) + 1)
            for attempt, first, last in self.steps or ()
            if attempt == batch.attempt
        )


@dataclass(frozen=True)
class Ledger:
    """The inputs of a summary, and the files that hold it."""

    files: list[ShardFile] = field(default_factory=list)
    # For each (attempt, rank), the step from which a row that it lacks is missing.
    missing_from: dict[tuple[int, int], int] = field(default_factory=dict)
    # The attempts in which the job logged its own loss.
    own_loss: frozenset[int] = frozenset()
    segments: tuple[Segment, ...] = ()


def make_ledger(files: list[ShardFile], coverage: list[Coverage]) -> Ledger:
    """The inputs of a summary made now."""
    steps = {(c.attempt, rank.rank): rank.missing_from for c in coverage for rank in c.ranks}
    missing_from = {owner: step for owner, step in steps.items() if step < LAST_STEP}
    return Ledger(files, missing_from, frozenset(c.attempt for c in coverage if logs_own_loss(c)))


def _stamp(summary: os.stat_result | None) -> list[int]:
    return [REVISION, summary.st_size, summary.st_mtime_ns] if summary else [REVISION, 0, 0]


def _segment(name: str, rows: int, steps: Any, replaced: Any) -> Segment:
    # The steps go into SQL and the name into a path, and a run may come from anywhere.
    return Segment(
        Path(name).name,
        int(rows),
        None if steps is None else tuple(Batch(*map(int, batch)) for batch in steps),
        tuple((int(attempt), tuple(map(int, own))) for attempt, own in replaced),
    )


def read_ledger(root: Path, summary: os.stat_result | None) -> Ledger:
    """The ledger in `root`, or an empty one if that does not describe this very summary file."""
    try:
        saved = json.loads((root / NAME).read_bytes())
        if saved["summary"][:2] != _stamp(summary)[:2]:
            return Ledger()
        segments = tuple(_segment(*each) for each in saved["segments"])
        if saved["summary"] != _stamp(summary):
            # The run has been copied. Its segments may hold steps that have no shards any more.
            return Ledger(segments=segments)
        columns = [tuple(names) for names in saved["columns"]]
        files = [
            ShardFile(path, size, mtime, columns[index], tuple(Span(*s) for s in spans), *notes)
            for path, size, mtime, index, spans, *notes in saved["files"]
        ]
        missing_from = {(attempt, rank): step for attempt, rank, step in saved["missing_from"]}
        return Ledger(files, missing_from, frozenset(saved["own_loss"]), segments)
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return Ledger()


def write_ledger(root: Path, ledger: Ledger, summary: os.stat_result | None) -> None:
    """Record that the summary file with this status was made from `ledger`."""
    columns = list({file.columns for file in ledger.files})
    files = [
        (f.path, f.size, f.mtime_ns, columns.index(f.columns), f.spans, f.problem, f.copy_of)
        for f in ledger.files
    ]
    missing_from = [(*owner, step) for owner, step in ledger.missing_from.items()]
    saved = {
        "summary": _stamp(summary),
        "columns": columns,
        "files": files,
        "missing_from": missing_from,
        "own_loss": sorted(ledger.own_loss),
        "segments": [(s.name, s.rows, s.steps, s.replaced) for s in ledger.segments],
    }
    with atomic_path(root / NAME) as temporary:
        temporary.write_text(json.dumps(saved), encoding="utf-8")


def _changes(old: Ledger, new: Ledger) -> Iterator[Batch]:
    # An unchanged file is nearly always the same object, and those need no hashing.
    same = {*map(id, old.files)} & {*map(id, new.files)}
    before, now = ({f for f in each.files if id(f) not in same and f.usable} for each in (old, new))
    for file in before ^ now:
        yield from (Batch(span.attempt, span.first_step, span.last_step) for span in file.spans)
    yield from (Batch(attempt, FIRST_STEP, LAST_STEP) for attempt in old.own_loss ^ new.own_loss)
    for owner in {*old.missing_from, *new.missing_from}:
        low, high = sorted(ledger.missing_from.get(owner, LAST_STEP) for ledger in (old, new))
        if low < high:
            yield Batch(owner[0], low, high - 1)


def _joined(batches: Iterator[Batch]) -> list[Batch]:
    joined: list[Batch] = []
    for batch in sorted(batches):
        last = joined[-1] if joined else None
        if last and last.attempt == batch.attempt and batch.first_step <= last.last_step + 1:
            joined[-1] = last._replace(last_step=max(last.last_step, batch.last_step))
        else:
            joined.append(batch)
    return joined


def _cut(batch: Batch, spans: list[Span], share: float) -> Iterator[Batch]:
    """Halve `batch` until each part is small enough, taking rows as even over a file's steps."""
    spans = [
        s for s in spans if s.first_step <= batch.last_step and batch.first_step <= s.last_step
    ]
    if not spans:
        return
    first = max(batch.first_step, min(span.first_step for span in spans))
    last = min(batch.last_step, max(span.last_step for span in spans))
    rows: dict[int, float] = defaultdict(float)
    for span in spans:
        inside = min(last, span.last_step) - max(first, span.first_step) + 1
        rows[span.rank] += span.rows * inside / (span.last_step - span.first_step + 1)
    small = sum(rows.values()) <= BATCH_ROWS and max(rows.values()) <= BATCH_ROWS_PER_RANK
    if first == last or (small and share >= 1):
        yield Batch(batch.attempt, first, last)
    else:
        for half in Batch(batch.attempt, first, last).halves():
            yield from _cut(half, spans, share * 2)


def stale_batches(old: Ledger, new: Ledger, workers: int = 1) -> list[Batch]:
    """The steps whose summary may differ between two ledgers, in order, cut up for `workers`."""
    spans = spans_by_attempt(new.files)
    stale = _joined(_changes(old, new))
    return [part for batch in stale for part in _cut(batch, spans[batch.attempt], 1 / workers)]
