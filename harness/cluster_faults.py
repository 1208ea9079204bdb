"""Does to real jobs what clusters do, and checks what is left: kills, signals and bad disks.

Jobs are forked from a server that has torch loaded, and write a file every 0.2 s instead of every
10, so that a kill often lands inside a write.
"""

import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import time
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import duckdb
import pandas as pd
import torch

import distprobe
from distprobe.cli import main as command
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from distprobe.probe.output import recorder, writer

INTERVAL = 0.2
ROWS_A_STEP = 4
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "numba", "pandas", "duckdb"])


def training() -> tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], None]]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        optimizer.step()

    return model, optimizer, step


def start(job: Callable[..., None], *args: Any) -> tuple[Any, Connection]:
    ours, theirs = CONTEXT.Pipe()
    process = CONTEXT.Process(target=job, args=(theirs, *args))
    process.start()
    theirs.close()
    return process, ours


def steps_on_disk(run_dir: Path, attempt: int) -> int:
    """How many whole steps pandas and DuckDB find. They must agree, with no gap or double."""
    frame = pd.read_parquet(run_dir / "shards")
    if frame.empty:
        return 0
    shards = duckdb.read_parquet(f"{run_dir}/shards/**/*.parquet")
    assert shards.count("*").fetchall() == [(len(frame),)]
    assert not frame.duplicated(["attempt", "step", "kind", "name"]).any(), "a row is doubled"
    counts = frame[(frame["attempt"] == attempt) & (frame["kind"] == "grad")].groupby("step").size()
    assert list(counts.items()) == [(step, ROWS_A_STEP) for step in range(len(counts))], "a gap"
    return len(counts)


def _endless_job(pipe: Connection, run_dir: Path) -> None:
    writer.FIRST_INTERVAL = writer.LAST_INTERVAL = INTERVAL
    writer._TICK = INTERVAL / 10
    model, optimizer, step = training()
    distprobe.attach(model, optimizer, "grads", run_dir=run_dir, start_step=0)
    while True:
        step()
        pipe.send(time.monotonic())
        time.sleep(0.002)


def _endless_merge(pipe: Connection, run_dir: Path) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    pipe.send(None)
    while True:
        # A new copy of a shard gives each merge work to do, and must never count.
        shard = next(run_dir.glob("shards/attempt-*/**/*.parquet"))
        shutil.copy(shard, run_dir / ".copy")
        (run_dir / ".copy").replace(run_dir / f"shards/copy-{time.monotonic_ns()}.parquet")
        command(["merge", str(run_dir)])


def kills(root: Path, count: int, seed: int) -> str:
    """`kill -9` at random moments, of the capture and of the merge in turn."""
    chance, run_dir, worst, merged = random.Random(seed), root / "killed", 0.0, 0
    for attempt in range(count // 2):
        process, pipe = start(_endless_job, run_dir)
        ends = [pipe.recv()]
        while not any(run_dir.glob("shards/**/*.parquet")):
            ends.append(pipe.recv())
        time.sleep(chance.uniform(0, 4 * INTERVAL))
        process.kill()
        killed = time.monotonic()
        process.join()
        try:
            while True:
                ends.append(pipe.recv())
        except EOFError:
            lost = ends[steps_on_disk(run_dir, attempt) :]
        worst = max(worst, killed - lost[0] if lost else 0)

        process, pipe = start(_endless_merge, run_dir)
        pipe.recv()
        time.sleep(chance.uniform(0, 0.8))
        process.kill()
        process.join()
        if merged:
            assert len(pd.read_parquet(run_dir / "summary.parquet")) >= merged, "summary was lost"
        rows = distprobe.open_run(run_dir).summary().to_pandas()
        for copy in run_dir.glob("shards/copy-*"):
            copy.unlink()
        merged = len(pd.read_parquet(run_dir / "shards"))
        assert (len(rows), set(rows["numel"])) == (merged, {64, 8, 1}), "the summary is wrong"
    return f"{count} kills: at most {worst:.2f} s of rows lost, with a file every {INTERVAL} s"


def _signalled_job(pipe: Connection, run_dir: Path, case: str) -> None:
    # A shell starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if case == "own handler before":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    model, optimizer, step = training()
    with distprobe.attach(model, optimizer, "grads", run_dir=run_dir, merge=False):
        if case == "own handler after":
            assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(7)) == signal.SIG_DFL
        for _ in range(5):
            step()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        pipe.send(None)
        if case == "exception":
            raise KeyError
        if case == "SIGTERM while blocked":
            # Like a collective, this waits in C++, where no Python handler can run.
            torch.futures.Future().wait()
        while True:
            time.sleep(0.05)


SIGNALS = {
    "SIGTERM": (signal.SIGTERM, -signal.SIGTERM),
    "SIGTERM while blocked": (signal.SIGTERM, -signal.SIGTERM),
    "own handler before": (signal.SIGTERM, 7),
    "own handler after": (signal.SIGTERM, 7),
    "Ctrl-C": (signal.SIGINT, 1),
    "exception": (0, 1),
}


def signalled(root: Path, case: str) -> str:
    """No finished step is lost, and the exit status is the one that the job would have had."""
    process, pipe = start(_signalled_job, root / case, case)
    pipe.recv()
    time.sleep(0.1)
    number, status = SIGNALS[case]
    if number:
        os.kill(process.pid, number)
    process.join(60)
    process.kill()
    assert (process.exitcode, steps_on_disk(root / case, 0)) == (status, 5)
    return f"{case}: all 5 steps kept, exit status {status}"


def _fill(run_dir: Path) -> None:
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, resource.RLIM_INFINITY))


def _protect(run_dir: Path) -> None:
    for folder in (run_dir, *filter(Path.is_dir, run_dir.rglob("*"))):
        folder.chmod(0o555)
    if os.geteuid() == 0:
        os.seteuid(65534)


def _stall(run_dir: Path) -> None:
    # Opening a pipe that nobody writes to blocks for ever, as a dead file server does.
    request = run_dir / "attempts/0000/steer/0000/request.json"
    request.parent.mkdir(parents=True)
    os.mkfifo(request)
    time.sleep(3 * writer._TICK)


DISKS = {"full": _fill, "read-only": _protect, "vanished": shutil.rmtree, "stalled": _stall}


def _job_on_bad_disk(pipe: Connection, run_dir: Path, case: str | None) -> None:
    recorder.MAX_OPEN_ROWS, writer._TICK = 100, 0.1
    # No row reaches the disk before the fault, however slowly the job starts.
    writer.FIRST_INTERVAL = writer.LAST_INTERVAL = 3600.0
    if case == "stalled":
        writer.CLOSE_TIMEOUT = 0.5
    model, optimizer, step = training()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        probe = case and distprobe.attach(model, optimizer, "grads", run_dir=run_dir, merge=False)
        for number in range(100):
            if case and number == 1:
                time.sleep(5 * writer._TICK)
                DISKS[case](run_dir)
            step()
        if probe:
            probe.close()
    weights = [parameter.tolist() for parameter in model.parameters()]
    pipe.send((weights, [str(warning.message) for warning in caught]))


def bad_disk(root: Path, case: str) -> str:
    """Training goes on to the same weights, and every row that is lost is counted."""
    results = []
    for fault in (None, case):
        process, pipe = start(_job_on_bad_disk, root / case, fault)
        results.append(pipe.recv())
        process.join()
    (expected, _), (weights, messages) = results
    assert weights == expected, "the weights differ"
    # Each step has a row for its loss as well.
    lost = 100 * (ROWS_A_STEP + 1)
    assert any(f"{lost} rows were dropped in all" in m for m in messages), messages
    if case == "full":
        assert read_ranks(open_folder(root / case), 0)[0].rows_dropped == lost
    return f"{case} disk: same weights, all {lost} lost rows counted"
