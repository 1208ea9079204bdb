"""Rows of the timing probe and dumps of stalled ranks, written by hand."""

import datetime
import time
from dataclasses import replace

from distprobe.format.stalls.dumps import Collective, Dump, dumps_path, write_dumps
from tests.analysis.runs import row, write_run

START = datetime.datetime(2026, 1, 1, tzinfo=datetime.timezone.utc)
USUAL = {"data": 0.01, "forward": 0.3, "backward": 0.6, "optimizer": 0.05}
TORCH = "/env/lib/python3.12/site-packages/torch"


def timed_rows(n_ranks, n_steps, change=lambda rank, step: {}):
    """A job in which every rank waits for the slowest. `change` gives a rank's own columns."""
    rows = []
    for step in range(n_steps):
        usual = {f"{phase}_seconds": seconds for phase, seconds in USUAL.items()}
        own = [usual | change(rank, step) for rank in range(n_ranks)]
        work = [sum(columns[key] for key in usual) for columns in own]
        for rank, columns in enumerate(own):
            # Each host's clock is an hour ahead of the last one's.
            when = START + datetime.timedelta(seconds=step, hours=rank)
            shared = {
                **{"kind": "timing", "name": "step", "step": step, "rank": rank, "time": when},
                **{"host": f"node{rank}", "host_bytes": 10**9, "host_free_bytes": 10**11},
                **{"step_seconds": max(work), "wait_seconds": max(work) - work[rank]},
                **{"evaluation_seconds": 0.0, "samples": 8, "tokens": 1024},
            }
            rows.append(row(None, **shared | columns))
    return rows


def nccl(number, operation="all_reduce", size=8, finished=False, line=30, **more):
    place = f"/job/train.py:{line} in main"
    more = {"group": "0", **more}
    inputs = {"inputs": f"Float[{size}]", "numel": size, "line": place, "finished": finished}
    return Collective(number=number, operation=f"nccl:{operation}", **inputs, **more)


def dump(*frames, line=40, **fields):
    """A stall at step 2, in `loss.item()` unless there are further frames."""
    known = {"reason": "stall", "time": 0.0, "idle_seconds": 30.0, "step_seconds": 1.0}
    known |= {"step": 2, "phase": "data", "stack": [f"/job/train.py:{line} in main", *frames]}
    return Dump(**known | fields)


def write_stalled(path, dumps, status="running", records=None):
    """A run on other hosts, with a dump or None for each rank."""
    live = {"status": status, "host": "elsewhere", "updated": time.time(), "stall_seconds": 30.0}
    live |= {"first_step": 0, "last_step": 1}
    records = {rank: live | (records or {}).get(rank, {}) for rank in range(len(dumps))}
    folder = write_run(path, timed_rows(len(dumps), 2), records=records)
    for rank, own in enumerate(dumps):
        if own is not None:
            write_dumps(dumps_path(folder, 0, rank), [replace(own, time=time.time())])
    return folder
