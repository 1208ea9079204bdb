"""Where each rank of an attempt was last seen, and whether it still lives."""

import math
import os
import socket
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from distprobe.analysis.coverage import Coverage, RankCoverage
from distprobe.analysis.diagnose.context import Row, RuleContext
from distprobe.analysis.diagnose.stalls.stopped import Stopped, read_stopped
from distprobe.analysis.diagnose.wording import tensor
from distprobe.format.attempts import RankRecord, rank_path
from distprobe.format.folder import RunFolder
from distprobe.format.wording import numbered

_MOST_PLACES = 6
# A live rank rewrites its record at least once a minute.
_MISSED_WRITE = 75.0


@dataclass(frozen=True)
class LastSeen:
    """One rank, as it was last seen."""

    rank: RankCoverage
    # Its status, or "dead" if it is gone and never said so.
    state: str
    # Its last tensor, with the `time` of its last row and the usual seconds a step, `pace`.
    last: Row
    # When it last wrote its record.
    heard: float

    @property
    def place(self) -> str:
        step = self.rank.last_step
        if step is None:
            return "no step on record" if self.rank.record else "no record and no rows"
        if not self.last:
            return f"step {step}"
        if self.last["step"] == step:
            return f"step {step}, {tensor(self.last)}"
        return f"step {step}; the last tensor is {tensor(self.last)}, at step {self.last['step']}"


def _has_exited(pid: int) -> bool:
    try:
        # A killed process stays listed until its parent collects it.
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b") ")[2].startswith(b"Z")
    except OSError:
        try:
            os.kill(pid, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, ProcessLookupError)
    return False


def _is_gone(record: RankRecord, silence: float) -> bool:
    if record.aborted or time.time() - record.updated > silence:
        return True
    here = record.host == socket.gethostname() and record.pid > 0 and os.name == "posix"
    return here and _has_exited(record.pid)


def _written(folder: RunFolder, record: RankRecord) -> float:
    """When the record was last written, by the file system's clock, which all hosts share."""
    try:
        return rank_path(folder, record.attempt, record.rank).stat().st_mtime
    except OSError:
        return math.nan


def stopped_ranks(
    folder: RunFolder, attempt: Coverage, over: bool, silence: float
) -> tuple[list[Stopped], dict[int, str]]:
    """The ranks that have a current dump, and each rank's status.

    That is "dead" if the rank is gone and never said so. `over` means that a later attempt exists.
    """
    state = {rank.rank: rank.status for rank in attempt.ranks}
    for rank in attempt.ranks:
        if rank.status == "running" and (over or (rank.record and _is_gone(rank.record, silence))):
            state[rank.rank] = "dead"
    stopped = read_stopped(folder, ((record, state[record.rank]) for record in attempt.records))
    if waiting := [each.record for each in stopped if each.waits]:
        dumped, heard = {each.rank for each in stopped}, _written(folder, waiting[0])
        for record in attempt.records:
            if state[record.rank] == "running" and record.rank not in dumped:
                if heard - _written(folder, record) > _MISSED_WRITE:
                    state[record.rank] = "dead"
    return stopped, state


def last_seen(context: RuleContext, attempt: Coverage, state: Mapping[int, str]) -> list[LastSeen]:
    """Where each rank was last seen, leaving out ranks that no probe selects."""
    ranks = [rank for rank in attempt.ranks if rank.selected]
    steps = [rank.last_row_step for rank in ranks if rank.last_row_step is not None]
    rows = context.rows(
        "ranks/last_rows", attempt=attempt.attempt, since=min(steps, default=0) - 100
    )
    lasts = {row["rank"]: row for row in rows}
    return [
        LastSeen(r, state[r.rank], lasts.get(r.rank, {}), r.record.updated if r.record else 0)
        for r in ranks
    ]


def _tensor_key(each: LastSeen) -> tuple[object, ...]:
    return tuple(each.last.get(key) for key in ("step", "kind", "name", "slot", "call"))


def laggards(ranks: Sequence[LastSeen]) -> list[LastSeen]:
    """The ranks that got least far, which may be all of them."""
    staged = len({each.last["first_rank"] for each in ranks if each.last}) > 1

    # Ranks that log different things number one tensor differently.
    seqs = {_tensor_key(each): each.last.get("seq", 0) for each in ranks}

    def progress(each: LastSeen) -> tuple[float, float]:
        record, step = each.rank.record, each.rank.last_step
        if step is None or (record and record.last_step == step):
            return -1 if step is None else step, math.inf
        # Stages run different code, so only the clock can order them.
        return step, each.last.get("time", 0) if staged else seqs[_tensor_key(each)]

    least = min(map(progress, ranks))
    return [each for each in ranks if progress(each) == least]


def places(ranks: Sequence[LastSeen]) -> list[str]:
    """A line for each place at which some ranks were last seen, the rarest first."""
    groups = defaultdict(list)
    for each in ranks:
        groups[f"({each.state}): {each.place}"].append(each.rank.rank)
    ordered = sorted(groups.items(), key=lambda group: len(group[1]))
    lines = [f"{numbered('rank', numbers)} {place}" for place, numbers in ordered]
    if (more := len(lines) - _MOST_PLACES) > 0:
        lines[_MOST_PLACES - 2 : -1] = [f"and {more + 1} more places, which the query lists"]
    return lines
