"""The report's pictures of time and memory, and its table of the ranks by stack."""

from typing import Any

import numpy as np

from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose import THRESHOLDS
from distprobe.analysis.diagnose.ranks.progress import stopped_ranks
from distprobe.analysis.diagnose.stalls.stopped import StackGroup, stack_groups
from distprobe.analysis.reader import Reader
from distprobe.analysis.report.packing import pack_steps

MEMORIES = ("host", "device")


def times(run: Reader, n_columns: int) -> dict[str, Any] | None:
    """A grid of ranks by steps for each phase, or None if no step was timed."""
    cells = run.sql(read_sql("report/times"), {"columns": n_columns})
    if not len(cells):
        return None
    ranks, rows = np.unique(np.asarray(cells["rank"]), return_inverse=True)
    return {"ranks": ranks.tolist(), **pack_steps(cells, rows, skip=["rank"])}


def memory_points(memory: str) -> str:
    """The query for the curves of one of `MEMORIES`."""
    return read_sql("report/memory").format(memory=memory)


def stacks(run: Reader) -> dict[int, list[StackGroup]]:
    """For each attempt, its ranks that have not gone on since they wrote their stacks."""
    coverage, found = run.coverage(), {}
    for attempt in reversed(coverage):
        over = attempt is not coverage[-1]
        stopped, _ = stopped_ranks(run.folder, attempt, over, THRESHOLDS["missing_rank.silence"])
        if stopped:
            found[attempt.attempt] = stack_groups(stopped)
    return found
