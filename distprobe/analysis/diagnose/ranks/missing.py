"""`missing_rank`: tells the rank that died or hung from the ranks that then waited for it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

from distprobe.analysis.coverage import Coverage
from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.ranks.progress import (
    LastSeen,
    laggards,
    last_seen,
    places,
    stopped_ranks,
)
from distprobe.analysis.diagnose.stalls.stopped import Stopped, stack_lines
from distprobe.analysis.diagnose.stalls.verdict import LEAST_STALL, Verdict, explain, never_arrived
from distprobe.analysis.diagnose.wording import duration
from distprobe.format.attempts import RankRecord
from distprobe.format.stalls.dumps import dumps_path
from distprobe.format.wording import as_argument, numbered

_KILLED = "it was killed: out of memory, a lost node, a crash in native code; see its log and dmesg"
_GLOO = "gloo aborted it, because it gave a collective a smaller tensor than the others did"
_STUCK = (
    "it is stuck in its data loader, in I/O or on a faulty device",
    "it took another branch than the rest, and so skipped a collective",
)
_ABORTED = "died in an abort"
# What can become of a rank, and why.
_FATES = {
    "died": (
        _KILLED,
        "it left through os._exit, and so never closed its probe",
        _GLOO,
    ),
    _ABORTED: (
        "NCCL's watchdog ended it after a CUDA error or a timeout; its log has the reason",
        _GLOO,
        "other native code failed an assertion, or threw an exception that nothing caught",
    ),
    "hung": _STUCK,
    "hung or died": (*_STUCK, _KILLED),
    "is keeping the others waiting": ("it is evaluating or saving", *_STUCK),
    "failed": ("an exception or Ctrl-C; see the job's log",),
    "was terminated": ("its node was drained or preempted, or the job reached its time limit",),
    "ended before the others": ("it had fewer batches than they",),
    "left no record and no rows": (
        "it died before it attached, or it never attaches; if that is meant, set ranks",
        "its files are on another node; give that folder to `distprobe merge`",
    ),
    "wrote rows that are not in the run": ("its shards were deleted, or are on another node",),
}
# While the job runs, a shorter pause in its rows is no stall, however fast the steps are.
_LEAST_LIVE_STALL = 5.0


def _stalled(ranks: Sequence[LastSeen], limits: Limits, least: float) -> bool:
    """True if all these ranks stayed alive long after the last row that any of them made."""
    waiting = [each.heard for each in ranks if each.state != "finished"]
    # In a step that is not captured, silence means nothing.
    captured = all(each.rank.last_step == each.rank.last_row_step for each in ranks)
    if not (waiting and captured and any(each.last for each in ranks)):
        return False
    pace = median([each.last["pace"] for each in ranks if each.last.get("pace")] or [least])
    idle = min(waiting) - max(each.last.get("time", 0) for each in ranks)
    return idle > max(least, limits["stall"] * pace)


def _blame(
    ranks: Sequence[LastSeen], stopped: Sequence[Stopped], limits: Limits
) -> tuple[Sequence[LastSeen], str, bool]:
    """The ranks to blame, their fate, and whether that is certain, when no stack shows a hang."""
    state = defaultdict(list)
    for each in ranks:
        state[each.state].append(each)
    failed, live = state["failed"], state["running"]
    broken = bool(failed or state["dead"] or state["terminated"])
    if state["missing"] and not live and len(state["missing"]) < len(ranks):
        return state["missing"], "left no record and no rows", broken
    behind = laggards(ranks)
    behind = behind if len(behind) < len(ranks) else []
    dumped, waiting = {s.rank for s in stopped}, {s.rank for s in stopped if s.waits}
    # Rows can only guess at a hang, so they do not overrule a rank that would have reported one.
    reports = all(
        each.rank.rank in dumped if broken else each.rank.record and each.rank.record.stall_seconds
        for each in behind
    )
    if behind and all(each.state == "finished" for each in behind):
        # DDP's join lets ranks end early, so only what became of the others makes it a fault.
        if failed or (broken and _stalled(ranks, limits, LEAST_STALL)):
            return behind, "ended before the others", True
    elif not reports and _stalled(ranks, limits, LEAST_STALL if broken else _LEAST_LIVE_STALL):
        return behind, "hung" if broken else "is keeping the others waiting", broken
    # NCCL also aborts the ranks that waited for one that was killed or has failed.
    aborted = [each for each in state["dead"] if each.rank.record and each.rank.record.aborted]
    if len(aborted) < len(state["dead"]):
        return [each for each in state["dead"] if each not in aborted], "died", True
    first_failure = min((each.heard for each in failed), default=math.inf)
    if any(each.heard <= first_failure for each in aborted):
        return laggards(aborted), _ABORTED, True
    if raised := [each for each in failed if each.rank.rank in dumped - waiting]:
        return laggards(raised), "failed", True
    if failed:
        timed_out = _stalled(failed, limits, LEAST_STALL)
        if live and (timed_out or len(live) < len(ranks) / 2):
            return live, "hung or died", True
        # The first rank to end breaks the others' collectives, and so they fail after it.
        if earlier := [each for each in state["terminated"] if each.heard < first_failure]:
            return earlier, "was terminated", 2 * len(earlier) <= len(ranks)
        return laggards(failed), "failed", True
    lost = [each for each in ranks if each.rank.rows_lost and not each.rank.rows]
    return lost, "wrote rows that are not in the run", True


def _exception(record: RankRecord | None) -> tuple[str, str]:
    """The first line of the exception that ended a rank, and evidence of where it was raised."""
    if record is None or not record.exception:
        return "", ""
    headline = record.exception.partition("\n")[0]
    # In a chain of exceptions, its own frames are those just before its message.
    trace = (record.exception_traceback or "").partition(f"\n{headline}")[0]
    frames = re.findall(r'^  File "(.*)", line (\d+), in (.*)$', trace, re.MULTILINE)
    place = "rank {} raised it at {}:{}, in {}".format(record.rank, *frames[-1]) if frames else ""
    return headline, place


def _query(attempt: Coverage) -> str:
    return (
        "SELECT rank, max(step) AS step, arg_max([kind, name], (step, seq)) AS tensor "
        f"FROM shards WHERE attempt = {attempt.attempt} GROUP BY rank ORDER BY step, max(time)"
    )


def _host(attempt: Coverage, numbers: Sequence[int]) -> str:
    blamed = set(numbers)
    hosts = {record.host for record in attempt.records if record.rank in blamed}
    return f"the host is {min(hosts)}" if len(hosts) == 1 else ""


def _hang(
    context: RuleContext,
    attempt: Coverage,
    verdict: Verdict,
    stopped: Sequence[Stopped],
    ranks: Sequence[LastSeen],
) -> Finding:
    restarted = attempt is not context.coverage[-1]
    last = next((each.last for each in ranks if each.rank.rank in verdict.ranks[:1]), {})
    captured = bool(last) and last["step"] == verdict.step and last["kind"] != "timing"
    idle = max(stopped, key=lambda each: each.idle)
    usual = idle.dump.step_seconds
    stacks = dumps_path(context.run.folder, attempt.attempt, 0).parent
    return finding(
        (last if captured else {}) | {"step": verdict.step, "attempt": attempt.attempt},
        "error" if verdict.certain and not restarted else "warning",
        verdict.message,
        *stack_lines(stopped),
        f"no progress for {duration(idle.idle)}"
        + ("" if usual is None else f", where a step takes {duration(usual)}"),
        *(places(ranks) if captured else ()),
        _host(attempt, verdict.ranks),
        f"the whole stacks and the recent collectives are in {as_argument(stacks)}",
        f"the job went on as attempt {attempt.attempt + 1}" if restarted else "",
        ranks=verdict.ranks,
        causes=verdict.causes,
        query=_query(attempt),
    )


def _attempt(context: RuleContext, attempt: Coverage, limits: Limits) -> Iterator[Finding]:
    known = [rank for rank in attempt.ranks if rank.selected or rank.record]
    if all(rank.status == "finished" and (rank.rows or not rank.rows_lost) for rank in known):
        return
    restarted = attempt is not context.coverage[-1]
    stopped, state = stopped_ranks(context.run.folder, attempt, restarted, limits["silence"])
    ranks, dumped = last_seen(context, attempt, state), {each.rank for each in stopped}
    others = {rank: own for rank, own in state.items() if rank not in dumped}
    if verdict := explain(stopped, others, limits):
        yield _hang(context, attempt, verdict, stopped, ranks)
        return
    blamed, fate, certain = _blame(ranks, stopped, limits)
    # A job that was ended as a whole and then went on has had no more than a requeue.
    if not blamed or (restarted and len(blamed) == len(ranks)):
        return
    first, numbers = blamed[0], [each.rank.rank for each in blamed]
    steps = [first.rank.last_step]
    waiting = [each for each in stopped if each.waits and each.rank not in numbers]
    lossy = first.state in ("dead", "running") and fate.endswith("died")
    if lossy:
        # A killed rank loses its last seconds of rows. The ranks that waited for it do not.
        steps += [each.rank.last_step for each in ranks if each.state in ("failed", "terminated")]
        steps += [each.dump.step for each in waiting]
    step = max((step for step in steps if step is not None), default=None)
    # Ranks that fail later only report that the first one has gone.
    earliest = min(blamed, key=lambda each: each.heard)
    exception, raised_at = _exception(earliest.rank.record)
    yield finding(
        first.last | {"step": step, "attempt": attempt.attempt},
        "error" if certain and not restarted else "warning",
        f"{numbered('rank', numbers)} {fate}"
        + (exception and f" with {exception}")
        + (f", and {never_arrived(waiting)}" if waiting and (lossy or fate == _ABORTED) else "")
        + ("" if first.rank.last_step is None else f"; last seen at {first.place}"),
        raised_at,
        *places(ranks),
        *stack_lines(stopped),
        _host(attempt, numbers),
        "a killed rank loses up to a minute of rows, so it may have got further" if lossy else "",
        f"the job went on as attempt {attempt.attempt + 1}" if restarted else "",
        ranks=numbers,
        causes=_FATES[fate],
        query=_query(attempt),
    )


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for attempt in reversed(context.coverage):
        yield from _attempt(context, attempt, limits)


MISSING_RANK = Rule(
    "missing_rank",
    _find,
    needs=(),
    causes=(),
    limits={"silence": 300, "stall": 10, "patience": 600},
)
