"""Follows a live run for `distprobe watch`: each look gives what is new since the last one."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from distprobe.analysis.coverage import FIRST_STEP, LAST_STEP, Coverage
from distprobe.analysis.curves import Point, read_points
from distprobe.analysis.diagnose import Diagnosis, Finding, diagnose
from distprobe.analysis.diagnose.incremental import EVENTS, PRESENT
from distprobe.analysis.diagnose.ranks.progress import stopped_ranks
from distprobe.analysis.ledger import Batch
from distprobe.analysis.reader import Reader, Scratch, read_run
from distprobe.format.errors import DistprobeError
from distprobe.format.folder import RunFolder

# Whole passes take no more than about this share of the time.
_WHOLE_SHARE = 0.2


@dataclass(frozen=True)
class Look:
    """A run at one moment."""

    # The last attempt, or None before any rank has joined.
    attempt: int | None
    # The furthest step that one of its ranks has begun.
    step: int | None
    # Its ranks by state: a status of `RankCoverage`, or "dead" if one is gone and never said so.
    states: dict[str, list[int]]
    # When one of them last wrote its record.
    heard: float
    diagnosis: Diagnosis
    new_findings: list[Finding]
    new_points: list[Point]
    # The ranks' own warnings, and what could not be read or checked.
    warnings: list[str]

    @property
    def is_live(self) -> bool:
        return "running" in self.states or not self.heard

    @property
    def has_finished(self) -> bool:
        return bool(self.heard) and set(self.states) == {"finished"}


def _unsettled_from(attempt: Coverage, running: list[int]) -> int:
    """The first step to which one of the `running` ranks may still add rows."""
    steps, live = [], set(running)
    for rank in attempt.ranks:
        if rank.rank in live and rank.last_row_step is not None:
            steps.append(rank.last_row_step)
        elif rank.rank in live and rank.selected and rank.last_step is None:
            # It has not come to its first file. One that has, and had no rows, may never have any.
            steps.append(FIRST_STEP)
    return min(steps, default=LAST_STEP)


class _News:
    """Tells a new finding from a known one whose step or wording has moved with more rows."""

    def __init__(self) -> None:
        self._told: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
        self._held: set[tuple[object, ...]] = set()

    def take(self, findings: tuple[Finding, ...], unsettled_from: int) -> Iterator[Finding]:
        groups = defaultdict(list)
        for each in findings:
            event = each.step if each.rule in EVENTS else None
            groups[each.rule, each.severity, each.attempt, event].append(each)
        # A stall that has passed may come again.
        for key in [key for key in self._told if key[0] in PRESENT and key not in groups]:
            del self._told[key]
        held, self._held = self._held, set()
        for key, group in groups.items():
            told = self._told[key]
            places = [(each.step, each.name) for each in told]
            fresh = [each for each in group if (each.step, each.name) not in places]
            for finding in fresh[: max(0, len(group) - len(told))]:
                # The other ranks' files are a moment behind, and may show where it really began.
                if (finding.step or 0) >= unsettled_from and key not in held:
                    self._held.add(key)
                else:
                    told.append(finding)
                    yield finding

    @property
    def is_holding(self) -> bool:
        return bool(self._held)


class _WholePasses:
    """Runs a long run's whole passes on a thread, so that new steps are not kept waiting."""

    def __init__(self, thresholds: Mapping[str, float]) -> None:
        self._thresholds = thresholds
        self._running: tuple[threading.Thread, Reader] | None = None
        self._not_before = 0.0

    def start(self, run: Reader) -> None:
        if time.monotonic() >= self._not_before:
            self._not_before = float("inf")
            self._running = threading.Thread(target=self._pass, args=(own := run.fork(),)), own
            self._running[0].start()

    def _pass(self, run: Reader) -> None:
        began = time.monotonic()
        try:
            # The next look reads what this keeps in the run, or else finds that it is still due.
            with suppress(DistprobeError, OSError, KeyboardInterrupt, RuntimeError):
                diagnose(run, self._thresholds, whole=True)
        finally:
            self._not_before = began + (time.monotonic() - began) / _WHOLE_SHARE

    def stop(self) -> None:
        while self._running and self._running[0].is_alive():
            self._running[1].interrupt()
            self._running[0].join(0.02)


class Follower:
    """Looks at one run again and again. With `in_full`, its points have the layers' curves too."""

    def __init__(self, folder: RunFolder, thresholds: Mapping[str, float], in_full: bool) -> None:
        self.folder = folder
        self._thresholds, self._in_full = thresholds, in_full
        self._scratch = Scratch()
        self._news = _News()
        self._passes = _WholePasses(thresholds)
        # For each attempt, the first step whose point has not been given.
        self._next: dict[int, int] = {}
        self._seen: object = None

    def close(self) -> None:
        self._passes.stop()

    def _activity(self) -> list[tuple[Path, int]]:
        """A rank replaces its record whenever it writes rows, which touches the record's folder."""
        with suppress(OSError):
            return [(path, path.stat().st_mtime_ns) for path in self.folder.attempts.iterdir()]
        return []

    def may_have_news(self) -> bool:
        return self._news.is_holding or self._activity() != self._seen

    def look(self, *, last: bool = False) -> Look:
        """The run now. The `last` look holds nothing back, and gives what `diagnose` would."""
        self._seen = self._activity()
        with suppress(OSError):
            self.folder.watched.touch()
        run = read_run(self.folder.root, self._scratch)
        coverage, states = run.merged.coverage, defaultdict(list)
        latest = coverage[-1] if coverage else Coverage(0, None, ())
        silence = self._thresholds["missing_rank.silence"]
        _, by_rank = stopped_ranks(self.folder, latest, over=False, silence=silence)
        for rank, state in by_rank.items():
            if state != "unselected":
                states[state].append(rank)
        unsettled = _unsettled_from(latest, [] if last else states.get("running", []))
        if last:
            self._passes.stop()
        diagnosis = diagnose(run, self._thresholds, whole=None if last else False)
        if diagnosis.provisional:
            self._passes.start(run)
        points = self._points(run, unsettled)
        steps = [rank.last_step for rank in latest.ranks if rank.last_step is not None]
        failed = [f"the rule {each.rule} could not run: {each.error}" for each in diagnosis.failed]
        return Look(
            attempt=latest.attempt if coverage else None,
            step=max(steps, default=None),
            states=dict(states),
            heard=max((record.updated or 1 for record in latest.records), default=0),
            diagnosis=diagnosis,
            new_findings=list(self._news.take(diagnosis.findings, unsettled)),
            new_points=points,
            warnings=[*latest.warnings, *run.left_out(), *failed],
        )

    def _points(self, run: Reader, unsettled: int) -> list[Point]:
        points, reached = [], {}
        for attempt in run.merged.coverage:
            ends = [
                held.last_step
                for each in run.merged.segments
                for held in each.segment.steps or [Batch(attempt.attempt, 0, LAST_STEP)]
                if held.attempt == attempt.attempt
            ]
            first, last = self._next.get(attempt.attempt, FIRST_STEP), max(ends, default=FIRST_STEP)
            if attempt is run.merged.coverage[-1]:
                last = min(last, unsettled - 1)
            if ends and first <= last:
                # Only the times come from the shards.
                steps = Batch(attempt.attempt, first, last)
                window = run.fork(steps, FIRST_STEP if self._in_full else LAST_STEP)
                if new := read_points(window, attempt.attempt, in_full=self._in_full):
                    points += new
                    reached[attempt.attempt] = new[-1].step + 1
        self._next |= reached
        return points
