"""How far each rank got and which of its rows may be missing, from its record and its shards."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyarrow as pa

from distprobe.analysis.inventory import ShardFile, Span, select_shards, spans_by_attempt
from distprobe.format.attempts import AttemptRecord, RankRecord, read_attempts, read_ranks
from distprobe.format.errors import ConfigError
from distprobe.format.folder import RunFolder
from distprobe.format.ranges import ALL, Ranges, parse_ranges
from distprobe.format.selection import ALWAYS_ON

FIRST_STEP, LAST_STEP = -(2**62), 2**62


@dataclass(frozen=True)
class RankCoverage:
    """One rank in one attempt."""

    rank: int
    record: RankRecord | None
    # Whether some probe selects it. If none does, no row is expected of it.
    selected: bool
    rows: int
    # The last step that it has a row of.
    last_row_step: int | None
    # Rows that its record says were written, and that no readable shard holds.
    rows_lost: int
    # The kind and name of its last row. Run.coverage() looks them up if it did not finish.
    last_kind: str | None = None
    last_name: str | None = None

    @property
    def status(self) -> str:
        """`finished`, `failed`, `terminated`, `running` (or killed, or hung), `missing` (no trace
        of it) or `unselected` (no trace, and none expected)."""
        if self.record:
            return self.record.status
        return "running" if self.rows else "missing" if self.selected else "unselected"

    @property
    def rows_dropped(self) -> int:
        return self.record.rows_dropped if self.record else 0

    @property
    def last_step(self) -> int | None:
        """The last step that it is known to have begun."""
        steps = (self.last_row_step, self.record.last_step if self.record else None)
        return max((step for step in steps if step is not None), default=None)

    @property
    def missing_from(self) -> int:
        """The first step at which rows of this rank may be lost, or not yet written.

        At any earlier step, a row that is absent is one that the rank never captured.
        """
        if not self.selected:
            return LAST_STEP
        if self.rows_lost or self.rows_dropped:
            return FIRST_STEP
        if self.status == "finished":
            return LAST_STEP
        # A running rank's record can be ahead of its files.
        if self.record and self.status != "running" and self.record.last_step is not None:
            return self.record.last_step + 1
        return FIRST_STEP if self.last_row_step is None else self.last_row_step


@dataclass(frozen=True)
class Coverage:
    """One attempt. `ranks` has every rank of the job, in order."""

    attempt: int
    record: AttemptRecord | None
    ranks: tuple[RankCoverage, ...]

    @property
    def records(self) -> list[RankRecord]:
        return [rank.record for rank in self.ranks if rank.record]

    @property
    def unfinished(self) -> list[RankCoverage]:
        """The ranks that failed, were stopped, never came, or have not ended."""
        return [rank for rank in self.ranks if rank.status not in ("finished", "unselected")]

    @property
    def warnings(self) -> dict[str, list[int]]:
        """Each warning that was recorded, with the ranks that gave it."""
        ranks = defaultdict(list)
        for record in self.records:
            for warning in record.warnings:
                ranks[warning].append(record.rank)
        return dict(ranks)

    @property
    def unmatched_patterns(self) -> list[str]:
        """The include and exclude patterns that matched a name on no rank."""
        tried = [pair for record in self.records for pair in record.patterns.items()]
        return sorted({text for text, _ in tried} - {text for text, matched in tried if matched})


class MissingRange(NamedTuple):
    """Steps, both ends included, in which a rank's rows may be lost or not yet written.

    `other_kinds` are the kinds of row that this rank does not capture, which cannot be missing.
    """

    rank: int
    first_step: int
    last_step: int
    other_kinds: list[str]


Records = dict[int, tuple[AttemptRecord | None, list[RankRecord]]]


def _ranges(text: str) -> Ranges:
    try:
        return parse_ranges(text, "ranks")
    except ConfigError:
        return ALL


def _plans(record: RankRecord) -> Iterator[tuple[int, int, list[dict[str, Any]]]]:
    """The first and last step of each plan that a rank has had, and its probes."""
    start = FIRST_STEP
    for earlier in record.earlier_plans:
        yield start, earlier["until"] - 1, list(earlier["plan"].values())
        start = earlier["until"]
    yield start, LAST_STEP, list(record.plan.values())


def logs_own_loss(coverage: Coverage) -> bool:
    """Whether some rank called `log("loss", ...)`, as many jobs do on rank 0 alone."""
    return any(rank.record and rank.record.loss_source == "log" for rank in coverage.ranks)


def missing_ranges(coverage: Coverage) -> Iterator[MissingRange]:
    """For each rank, the steps in which an absent row makes the summary incomplete."""
    planned = {
        (probe["kind"], probe.get("ranks", "all"))
        for record in coverage.records
        for *_, probes in _plans(record)
        for probe in probes
    }
    kinds = {kind for kind, _ in planned}
    # A flight recorder writes a probe's rows only on the ranks that it fires on.
    held_back = coverage.record is not None and coverage.record.flight_recorder
    for rank in coverage.ranks:
        if rank.record:
            periods = [(a, b, {p["kind"] for p in probes}) for a, b, probes in _plans(rank.record)]
        else:
            own = {kind for kind, ranks in planned if rank.rank in _ranges(ranks)}
            periods = [(FIRST_STEP, LAST_STEP, own)]
        for first, last, own in periods:
            if (first := max(first, rank.missing_from)) < LAST_STEP and first <= last:
                yield MissingRange(
                    rank.rank, first, last, sorted(kinds if held_back else kinds - own)
                )


def read_records(folder: RunFolder) -> Records:
    """Each attempt's records. Read them before listing shards, lest new rows look lost."""
    attempts = {record.attempt: record for record in read_attempts(folder)}
    numbers = {int(path.name) for path in folder.attempts.glob("*") if path.name.isdecimal()}
    return {number: (attempts.get(number), read_ranks(folder, number)) for number in numbers}


def _attempt(
    number: int, record: AttemptRecord | None, ranks: list[RankRecord], spans: list[Span]
) -> Coverage:
    records = {rank.rank: rank for rank in ranks}
    held = defaultdict(list)
    for span in spans:
        held[span.rank].append(span)
    selected = _ranges(record.ranks) if record else ALL
    covered = []
    for rank in sorted({*range(record.world_size if record else 0), *records, *held}):
        own, rows = records.get(rank), sum(span.rows for span in held[rank])
        last = max((span.last_step for span in held[rank]), default=None)
        # With no shard at all, they were cleared away after a merge.
        lost = max(0, own.rows_written - rows) if own and spans else 0
        steered_in = bool(own and own.earlier_plans and any(plan for *_, plan in _plans(own)))
        covered.append(RankCoverage(rank, own, rank in selected or steered_in, rows, last, lost))
    return Coverage(number, record, tuple(covered))


def measure_coverage(records: Records, files: Iterable[ShardFile]) -> list[Coverage]:
    """The coverage of each attempt, oldest first."""
    spans = spans_by_attempt(files)
    return [
        _attempt(number, *records.get(number, (None, [])), spans[number])
        for number in sorted({*records, *spans})
    ]


def with_last_tensors(
    coverage: Coverage,
    sql: Callable[[str], pa.Table],
    folder: RunFolder,
    files: Iterable[ShardFile],
) -> Coverage:
    """`coverage` with the last tensor that each unfinished rank captured."""
    ends = {(coverage.attempt, rank.rank, rank.last_row_step) for rank in coverage.unfinished}
    last = [f for f in files if any((s.attempt, s.rank, s.last_step) in ends for s in f.spans)]
    if not last:
        return coverage
    found = sql(
        f"SELECT rank, arg_max([kind, name], (step, kind NOT IN {ALWAYS_ON}, seq))"
        f" FROM ({select_shards(folder, last)}) WHERE attempt = {coverage.attempt} GROUP BY rank"
    )
    tensors = dict(zip(*found.to_pydict().values(), strict=True))
    ranks = [
        replace(rank, last_kind=tensor[0], last_name=tensor[1])
        if (tensor := tensors.get(rank.rank))
        else rank
        for rank in coverage.ranks
    ]
    return replace(coverage, ranks=tuple(ranks))
