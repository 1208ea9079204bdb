"""`close()` merges a small run, and leaves a large one for after the job."""

import atexit
import os
import signal

import pandas as pd
import pytest
import torch

from distprobe.cli import main
from distprobe.format.atomic import atomic_path
from distprobe.probe.output import closing
from harness.cluster_faults import start
from tests.probe.jobs import Toy, attach, train

# Two steps, each with 16 gradients and a loss.
ROWS = 2 * 17


def job(run_dir, merge="auto", save=None):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with attach(model, optimizer, run_dir, "grads", merge=merge, start_step=0) as probe:
        train(model, optimizer)
        if save:
            torch.save(model.state_dict(), save)
            probe.checkpoint(save)


def test_the_merge_imports_nothing_from_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", "", str(tmp_path)]))
    for name in ("tokenize", "duckdb", "sitecustomize", "distprobe"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')")
    reads, read = [], closing.read_ranks
    monkeypatch.setattr(closing, "read_ranks", lambda *args: reads.append(args) or read(*args))
    job("run")
    assert len(pd.read_parquet("run/summary.parquet")) == ROWS
    assert not (tmp_path / "ran").exists() and len(reads) == 1


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_ROWS", ROWS - 1), ("MAX_BYTES", 1000), ("TIMEOUT", 0.0)]
)
def test_a_large_or_slow_merge_is_left_to_the_user(tmp_path, monkeypatch, capfd, limit, value):
    monkeypatch.setattr(closing, limit, value)
    job(tmp_path)
    assert not (tmp_path / "summary.parquet").exists()
    assert capfd.readouterr().err.endswith(f"next, run: distprobe merge {tmp_path}\n")


def test_the_shards_of_earlier_attempts_count_towards_a_runs_size(tmp_path, monkeypatch):
    monkeypatch.setattr(closing, "MAX_FILES", 1)
    job(tmp_path, merge=False)
    job(tmp_path)
    assert not (tmp_path / "summary.parquet").exists()


def test_with_merge_true_a_large_run_is_merged_when_the_process_exits(tmp_path, monkeypatch):
    handlers = []
    monkeypatch.setattr(closing, "MAX_ROWS", ROWS - 1)
    monkeypatch.setattr(atexit, "register", lambda *call: handlers.append(call))
    job(tmp_path, merge=True)
    assert not (tmp_path / "summary.parquet").exists()
    function, *args = handlers[-1]
    function(*args)
    assert len(pd.read_parquet(tmp_path / "summary.parquet")) == ROWS


def test_a_small_run_with_a_large_checkpoint_still_has_its_summary(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(closing, "MAX_CHECKPOINT_BYTES", 1000)
    job(tmp_path, save=tmp_path / "model.pt")
    summary = pd.read_parquet(tmp_path / "summary.parquet")
    assert len(summary.query("kind != 'saved_param'")) == ROWS
    assert not (tmp_path / "checkpoints.parquet").exists()
    assert f"next, run: distprobe merge {tmp_path}\n" in capfd.readouterr().err


def killed_while_writing(pipe, path):
    with atomic_path(path) as temporary:
        temporary.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_merge_clears_what_a_killed_one_left_and_nothing_else(tmp_path):
    job(tmp_path, merge=False)
    start(killed_while_writing, tmp_path / "summary.parquet")[0].join()
    assert len(list(tmp_path.glob(".*.tmp"))) == 1
    (tmp_path / ".notes.tmp").touch()
    with atomic_path(tmp_path / "report.html") as live:
        live.touch()
        assert main(["merge", str(tmp_path)]) == 0
        assert set(tmp_path.glob(".*.tmp")) == {live, tmp_path / ".notes.tmp"}
