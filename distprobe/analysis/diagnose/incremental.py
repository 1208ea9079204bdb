"""Diagnoses a long run again for the cost of its new steps.

A whole pass runs the rules on every step, and is kept in the run. A later look runs them on a
window: the steps that are new since the last look, with some before them as history. What begins
in the new steps is added to what is known. Whatever a window cannot settle makes a whole pass due.
"""

import hashlib
import json
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from distprobe.analysis.coverage import FIRST_STEP, LAST_STEP
from distprobe.analysis.diagnose.empty import has_ended
from distprobe.analysis.diagnose.findings import Finding, Skipped
from distprobe.analysis.inventory import ShardFile, Span
from distprobe.analysis.ledger import REVISION, Batch
from distprobe.analysis.reader import Reader
from distprobe.format.atomic import atomic_path

# A window's history has at least so many steps, and so many of one rank's rows.
HISTORY_STEPS, HISTORY_ROWS = 32, 20_000
# That is in the summary. Past those steps, it has the shards only as far as these go.
_HISTORY_FILES, _HISTORY_SHARD_ROWS = 200, 500_000
# A slow trend shows in no window. Whole passes at this spacing cost five times the last of them.
GROWTH = 1.25
# These rules describe the ranks as they are now, so each look's findings replace the last's.
PRESENT = ("missing_rank",)
# Each finding of these is an event of its own. Any other rule reports a fault once, at its start.
EVENTS = ("spike",)
_MOST_FINDINGS = 100


@dataclass(frozen=True)
class Checked:
    """What the rules made of a run, before consequences are folded under their causes."""

    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    nothing_captured: str | None
    # The kinds of row that the run has, and the checkpoints that no merge has checked.
    kinds: tuple[str, ...]
    unchecked: tuple[str, ...]
    # Whether a whole pass is due, and was not allowed.
    provisional: bool = False


Check = Callable[[Reader], Checked]


@dataclass(frozen=True)
class _Look:
    """What is kept of one look at a run."""

    # Names the whole pass that this look is, or goes on from.
    lineage: str
    # The run's `_situation`, its number of rows and its last step at that pass.
    situation: str
    rows: int
    last_step: int
    # The rule and severity of all that the pass found, or that a window found and it did not.
    settled: list[str]
    # The `_identity` of each shard that has been looked at.
    files: list[str]
    checked: Checked
    due: bool = False


def _digest(value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


@cache
def _rules_digest() -> str:
    sources = (path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".sql"))
    return _digest([REVISION, *(path.read_bytes() for path in sorted(sources))])


def _identity(file: ShardFile) -> str:
    return f"{file.path} {file.size} {file.mtime_ns}"


def _situation(run: Reader) -> str:
    """Stands for all that changes what the rules make of steps which they have seen."""
    table = run.folder.checkpoint_table
    attempts = [(each.attempt, has_ended(each)) for each in run.merged.coverage]
    checked = table.stat().st_mtime_ns if table.exists() else None
    return _digest((_rules_digest(), attempts, checked, sorted(run.changed)))


def _tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(item) if isinstance(item, list) else item for key, item in fields.items()}


def _read(path: Path) -> _Look | None:
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
        saved = json.loads(path.read_bytes())
        if saved.pop("rules") == _rules_digest():
            checked = _tuples(saved["checked"])
            checked["findings"] = tuple(Finding(**_tuples(each)) for each in checked["findings"])
            checked["skipped"] = tuple(Skipped(**each) for each in checked["skipped"])
            return _Look(**saved | {"checked": Checked(**checked)})
    return None


def _write(path: Path, look: _Look) -> None:
    saved = vars(look) | {"rules": _rules_digest(), "checked": asdict(look.checked)}
    with suppress(OSError), atomic_path(path) as temporary:
        temporary.write_text(json.dumps(saved), encoding="utf-8")


def _key(finding: Finding) -> str:
    return f"{finding.rule} {finding.severity}"


def _history_start(spans: Sequence[Span], step: int) -> int:
    """The first step of the history that goes with new steps from `step` on."""
    ranks = defaultdict(list)
    for span in spans:
        if span.first_step < step:
            ranks[span.rank].append(span)
    start, wanted = step, float(HISTORY_ROWS)
    busiest = max(ranks.values(), key=lambda own: sum(span.rows for span in own), default=[])
    for span in sorted(busiest, key=lambda span: -span.last_step):
        density = span.rows / (span.last_step - span.first_step + 1)
        end = min(step, span.last_step + 1)
        start = min(start, max(span.first_step, end - 1 - int(wanted / density)))
        if (wanted := wanted - density * (end - span.first_step)) <= 0:
            break
    return min(start, step - HISTORY_STEPS)


def _shards_start(spans: Sequence[Span], step: int) -> int:
    """The first step of which the history for new steps from `step` on may have the shards."""
    earlier = sorted((s for s in spans if s.first_step < step), key=lambda span: -span.last_step)
    rows = accumulate(span.rows for span in earlier)
    for count, (span, total) in enumerate(zip(earlier, rows, strict=True)):
        if count >= _HISTORY_FILES or total > _HISTORY_SHARD_ROWS:
            return min(span.last_step + 1, step - HISTORY_STEPS)
    return FIRST_STEP


class _Looker:
    """One look at a run that has shards."""

    def __init__(self, run: Reader, check: Check, thresholds: Mapping[str, float]) -> None:
        self._run, self._check = run, check
        self._files = {_identity(file): file for file in run.merged.files if file.usable}
        spans = [span for file in self._files.values() for span in file.spans]
        self._attempt = run.merged.coverage[-1].attempt
        self._spans = [span for span in spans if span.attempt == self._attempt]
        self._rows = sum(span.rows for span in spans)
        self._last_step = max((span.last_step for span in self._spans), default=-1)
        self._situation = _situation(run)
        # Two files, since `watch` looks at windows while a whole pass runs.
        name = f".diagnosed-{_digest(sorted((k, float(v)) for k, v in thresholds.items()))}"
        self._whole_path, self._since_path = (
            run.merged.cache / f"{name}{part}.json" for part in ("", "-since")
        )

    def _check_window(self, first_new: int) -> Checked:
        window = Batch(self._attempt, _history_start(self._spans, first_new), LAST_STEP)
        return self._check(self._run.fork(window, _shards_start(self._spans, first_new)))

    def _is_small(self, first_new: int) -> bool:
        """Whether the window for new steps from `first_new` on has under half of the run's rows."""
        start = max(find(self._spans, first_new) for find in (_history_start, _shards_start))
        inside = sum(
            span.rows * min(1, n / (span.last_step - span.first_step + 1))
            for span in self._spans
            if (n := span.last_step - start + 1) > 0
        )
        return 2 * inside < self._rows

    def is_long(self) -> bool:
        return self._rows > HISTORY_ROWS and self._is_small(self._last_step + 1)

    def whole_pass(self) -> Checked:
        checked = self._check(self._run)
        # A rule may take a window's first step for the job's, and then it always will.
        latest = self._check_window(self._last_step + 1)
        settled = sorted({_key(each) for each in (*checked.findings, *latest.findings)})
        run = (self._situation, self._rows, self._last_step)
        look = _Look(uuid.uuid4().hex, *run, settled, list(self._files), checked)
        _write(self._whole_path, replace(look, due=any(each.error for each in checked.skipped)))
        return checked

    def _last_look(self) -> _Look:
        whole, since = _read(self._whole_path), _read(self._since_path)
        if whole is None:
            return _Look("", "", 0, -1, [], [], Checked((), (), (), None, (), ()), due=True)
        return since if since and since.lineage == whole.lineage else whole

    def look_again(self, allow_whole: bool) -> Checked:
        last = self._last_look()
        new = [s for key in self._files.keys() - last.files for s in self._files[key].spans]
        steps = (span.first_step for span in new if span.attempt == self._attempt)
        first_new = min(steps, default=self._last_step + 1)
        due = (
            last.due
            or last.situation != self._situation
            or self._rows > GROWTH * last.rows
            or not self._files.keys() >= set(last.files)
            or any(span.attempt != self._attempt for span in new)
        )
        if not self._is_small(first_new):
            # The window would cost as much as the whole pass, so it is cut to the last steps.
            due, first_new = True, self._last_step + 1 - HISTORY_STEPS
        if due and allow_whole:
            return self.whole_pass()
        now = self._check_window(first_new)
        findings, unsettled = self._joined(last, now, first_new)
        due = due or unsettled or not set(last.checked.kinds) >= set(now.kinds)
        if due and allow_whole:
            return self.whole_pass()
        unchecked = tuple(dict.fromkeys((*last.checked.unchecked, *now.unchecked)))
        kept = replace(last.checked, findings=findings, unchecked=unchecked)
        if last.lineage and (new or kept != last.checked or due != last.due):
            _write(self._since_path, replace(last, files=list(self._files), checked=kept, due=due))
        failed = [each for each in now.skipped if each.error]
        ran = {each.rule for each in findings} | {each.rule for each in failed}
        skipped = (*(each for each in kept.skipped if each.rule not in ran), *failed)
        notes = now.notes
        if last.lineage and self._rows != last.rows:
            notes += (
                f"the whole run was last checked at step {last.last_step}, and each later step "
                "against its recent history; --whole checks all of it again",
            )
        return replace(kept, skipped=skipped, notes=notes, provisional=due)

    def _joined(
        self, last: _Look, now: Checked, first_new: int
    ) -> tuple[tuple[Finding, ...], bool]:
        """The findings so far, and whether the window has one that only a whole pass can place."""

        def is_fresh(finding: Finding) -> bool:
            """Whether it is for this window to say. A late rank's rows may change the answer."""
            if finding.attempt != self._attempt:
                return False
            return finding.rule in PRESENT or (finding.step or 0) >= first_new

        findings = [each for each in last.checked.findings if not is_fresh(each)]
        known, unsettled = set(map(_key, findings)), False
        for each in now.findings:
            if not is_fresh(each):
                unsettled |= each.rule not in PRESENT and _key(each) not in {*known, *last.settled}
            elif _key(each) not in known or each.rule in (*PRESENT, *EVENTS):
                findings.append(each)
        return tuple(findings), unsettled or len(findings) > _MOST_FINDINGS


def check_again(
    run: Reader, check: Check, thresholds: Mapping[str, float], whole: bool | None
) -> Checked:
    """`check` of `run`, for which a long run's last look is brought up to date.

    It makes a whole pass if `whole` is true, or if that is None and one is due.
    """
    if not run.merged.coverage or not (looker := _Looker(run, check, thresholds)).is_long():
        return check(run)
    if run.merged.behind:
        # What is kept must not count shards as seen whose steps the summary lacks.
        return check(run)
    return looker.whole_pass() if whole else looker.look_again(allow_whole=whole is None)
