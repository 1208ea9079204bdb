"""A run survives kills, signals, bad disks, restarts and odd names."""

import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import distprobe
from distprobe.cli import main
from distprobe.format.attempts import read_attempts
from distprobe.format.folder import open_folder
from distprobe.probe.output import writer
from harness import cluster_faults
from tests.launch.cluster import until
from tests.probe.jobs import Toy, attach, batch, shards, summary, train
from tests.ranks import run_ranks


def test_kill_9_leaves_a_readable_run_with_no_row_doubled(tmp_path):
    assert cluster_faults.kills(tmp_path, 6, seed=0).startswith("6 kills")


@pytest.mark.parametrize("case", cluster_faults.SIGNALS)
def test_a_signal_or_exception_loses_no_finished_step(tmp_path, case):
    assert "all 5 steps kept" in cluster_faults.signalled(tmp_path, case)


@pytest.mark.parametrize("case", cluster_faults.DISKS)
def test_training_goes_on_when_the_disk_fails(tmp_path, case):
    assert "same weights" in cluster_faults.bad_disk(tmp_path, case)


def test_the_rows_of_a_step_that_hangs_reach_the_disk(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(writer, "FIRST_INTERVAL", 1.0)
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def hang(*_):
        until(lambda: shards(tmp_path, step=1), "the writer", 60)
        assert main(["show", str(tmp_path)]) == 0

    with attach(model, optimizer, tmp_path, "activations"):
        train(model, optimizer, 1)
        model.layers[1].register_forward_pre_hook(hang)
        model(batch(1))
    assert "activation layers.0" in capsys.readouterr().out


@pytest.mark.parametrize("size", [5, 2**20 + 5])
def test_a_first_nan_reaches_the_disk_without_waiting_for_the_interval(tmp_path, monkeypatch, size):
    monkeypatch.setattr(writer, "FIRST_INTERVAL", 3600.0)
    monkeypatch.setattr(writer, "LAST_INTERVAL", 3600.0)
    with attach(Toy(), None, tmp_path, "params") as probe:
        for value in (1.0, 2.0, torch.nan):
            probe.log("x", torch.cat([torch.ones(size), torch.tensor([value])]))
            probe.step()
        until(lambda: shards(tmp_path, name="x", n_nan=1), "the writer", 60)
        assert [row["step"] for row in shards(tmp_path, name="x")] == [0, 1, 2]


def ddp_job(run_dir, steps=2, first=0):
    model = DistributedDataParallel(Toy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    run_dir = run_dir and str(run_dir).format(node=dist.get_rank() // 2)
    with attach(model, optimizer, run_dir, "grads", start_step=first) as probe:
        train(model, optimizer, steps, dist.get_rank())
    return probe.run_dir, probe.attempt


def test_nodes_with_no_shared_disk_merge_into_one_run(tmp_path):
    run_ranks(ddp_job, 4, tmp_path / "node{node}", env={"LOCAL_WORLD_SIZE": "2"})
    assert main(["merge", str(tmp_path / "node0"), str(tmp_path / "node1")]) == 0
    assert {row["n_ranks"] for row in summary(tmp_path / "node0").values()} == {4}


def test_a_restart_at_another_world_size_is_a_new_attempt(tmp_path):
    assert run_ranks(ddp_job, 3, tmp_path, 3) == [(tmp_path, 0)] * 3
    assert run_ranks(ddp_job, 2, tmp_path, 2, 2) == [(tmp_path, 1)] * 2
    query = "SELECT DISTINCT step, attempt, n_ranks FROM latest ORDER BY step"
    rows = [tuple(row.values()) for row in distprobe.open_run(tmp_path).sql(query).to_pylist()]
    assert rows == [(0, 0, 3), (1, 0, 3), (2, 1, 2), (3, 1, 2)]


def test_jobs_started_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "20000101-000000")
    with attach(Toy(), None, None) as one, attach(Toy(), None, None) as other:
        assert one.run_dir != other.run_dir
    assert len(set(run_ranks(ddp_job, 2, None))) == 1


RESTARTING = """
import os, torch
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(3)).backward()
optimizer.step()
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise RuntimeError("once")
"""


def test_an_elastic_restart_is_a_new_attempt_in_the_same_folder(tmp_path):
    (tmp_path / "train.py").write_text(RESTARTING)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--max-restarts=1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = ["-m", "distprobe.capture", "+probe=grads", "merge=false", "--", "train.py"]
    subprocess.run([*launcher, *job], cwd=tmp_path, check=True, capture_output=True)
    folder = open_folder(tmp_path / "runs/latest")
    assert [attempt.attempt for attempt in read_attempts(folder)] == [0, 1]
    assert [row["attempt"] for row in shards(folder.root, name="bias")] == [0, 1]


def test_odd_names_hosts_and_paths_stay_text_and_inside_the_run(tmp_path, monkeypatch):
    key, host = '../../it\'s "é" *[0]', "../n'1 *"
    monkeypatch.setattr("socket.gethostname", lambda: host)
    model = nn.ModuleDict({"a/b'; DROP TABLE shards; --": nn.Linear(5, 1)})
    run_dir = tmp_path / "deep/er/run [*] 'é'"
    with attach({key: model}, None, run_dir, {"params": {"tensors": True}}) as probe:
        probe.step()
    name = f"{key}.{next(iter(model))}.bias"
    run = distprobe.open_run(run_dir)
    assert run.shards(name=name)["host"].to_pylist() == [host]
    assert run.tensor(name, step=0, kind="param").shape == (1,)
    assert all(run_dir in path.parents for path in tmp_path.rglob("*") if Path.is_file(path))
