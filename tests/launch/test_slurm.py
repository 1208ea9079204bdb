"""The batch scripts, as `distprobe slurm` hands them out, on a real two-node Slurm."""

import json
import os
import re
import sys

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

import distprobe
from distprobe.cli import main
from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.folder import open_folder
from tests.launch.cluster import running_cluster, until, why_unavailable

SCRIPT = """
import json, os, pathlib, sys, time
import torch, torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    model(torch.randn(2, 3)).sum().backward()
    optimizer.step()
dist.barrier()
if "SLURM_RESTART_COUNT" not in os.environ:
    pathlib.Path(f"arguments-{dist.get_rank()}.json").write_text(json.dumps(sys.argv[1:]))
    time.sleep(600)
raise SystemExit(3)
"""


@pytest.fixture(scope="module")
def cluster():
    if reason := why_unavailable():
        assert "slurm" not in os.environ.get("DISTPROBE_REQUIRE", "").split(","), reason
        pytest.skip(reason)
    with running_cluster() as cluster:
        yield cluster


@pytest.fixture
def launch(tmp_path):
    assert main(["slurm", str(tmp_path / "my launch")]) == 0
    return tmp_path / "my launch"


def logs(folder):
    return "\n".join(path.read_text() for path in sorted(folder.glob("slurm-*.out")))


def test_the_scripts_are_copied_but_never_over_a_changed_one(launch, capsys):
    names = ["capture.sbatch", "merge.sbatch", "submit.sh", "verify.sbatch"]
    assert sorted(path.name for path in launch.iterdir()) == names
    (launch / "merge.sbatch").write_text("mine")
    assert main(["slurm", str(launch)]) == 2
    assert "exists and differs" in capsys.readouterr().err
    assert (launch / "merge.sbatch").read_text() == "mine"


def test_the_built_in_job_runs_on_two_nodes_and_is_merged_and_reported(cluster, launch, tmp_path):
    keys = ["+probe=grads", "parallel=fsdp", "train.max_steps=2", "train.batch_size=4"]
    printed = cluster.run(launch / "submit.sh", "--nodes=2", *keys, cwd=tmp_path)
    capture, merge = re.findall(r"job (\d+)", printed)
    assert cluster.wait(merge)["JobState"] == "COMPLETED", logs(tmp_path)
    assert cluster.job(capture)["JobState"] == "COMPLETED", logs(tmp_path)
    run_dir = tmp_path / f"runs/slurm-{capture}"
    run = distprobe.open_run(run_dir)
    assert set(run.summary(kind="grad")["n_ranks"].to_pylist()) == {2}
    assert True in run.checkpoints()["matches_live"].to_pylist()
    assert (run_dir / "report.html").exists()
    (attempt,) = read_attempts(open_folder(run.path))
    assert attempt.slurm == {"job_id": capture, "nodes": "n[1-2]", "restart_count": "0"}


@pytest.mark.parametrize(
    ("ranks", "options", "expected"),
    [
        ("", [], {"CPUs/Task": "4", "MinMemoryNode": "32G"}),
        ("2", [], {"CPUs/Task": "8", "MinMemoryNode": "64G"}),
        ("2", ["--cpus-per-task=3", "--mem=5G"], {"CPUs/Task": "3", "MinMemoryNode": "5G"}),
        ("2", ["--mem-per-cpu=2G"], {"CPUs/Task": "8", "MinMemoryCPU": "2G"}),
    ],
)
def test_the_jobs_ask_for_cpus_and_memory(cluster, launch, tmp_path, ranks, options, expected):
    command = (launch / "submit.sh", "--hold", *options)
    jobs = re.findall(r"job (\d+)", cluster.run(*command, cwd=tmp_path, NPROC_PER_NODE=ranks))
    capture, merge = map(cluster.job, jobs)
    cluster.run("scancel", *reversed(jobs))
    assert {key: capture.get(key) for key in expected} == expected
    assert (merge["CPUs/Task"], merge["MinMemoryNode"]) == ("4", "8G")


def test_the_warning_signal_requeues_and_the_merge_follows_a_failure(cluster, launch, tmp_path):
    (tmp_path / "my train.py").write_text(SCRIPT)
    arguments = ["two words", "*", "$HOME", "it's", "", "--", "run_dir=no"]
    keys = ["+probe=grads", "run_dir=my runs/é", "include=*", "--", "my train.py", *arguments]
    printed = cluster.run(launch / "submit.sh", "--nodes=2", *keys, cwd=tmp_path)
    capture, merge = re.findall(r"job (\d+)", printed)
    until(lambda: len(list(tmp_path.glob("arguments-*"))) == 2, "the first attempt")
    cluster.run("scancel", "--batch", "--signal=USR1", capture)
    until(lambda: cluster.job(capture)["JobState"] == "PENDING", "the requeue")
    # Slurm holds a requeued job back for two minutes. Some wait has to stay: a job that starts in
    # the second of its requeue is killed with "Job credential revoked".
    cluster.run("scontrol", "update", f"JobId={capture}", "StartTime=now+2")
    assert cluster.wait(merge)["JobState"] == "COMPLETED", logs(tmp_path)
    assert cluster.job(capture)["JobState"] == "FAILED"
    assert json.loads((tmp_path / "arguments-1.json").read_text()) == arguments
    folder = open_folder(tmp_path / "my runs/é")
    assert [a.slurm["restart_count"] for a in read_attempts(folder)] == ["0", "1"]
    assert [rank.status for rank in read_ranks(folder, 0)] == ["terminated"] * 2
    rows = distprobe.open_run(folder.root).summary(name="bias").to_pylist()
    expected = [(attempt, step, 2) for attempt in (0, 1) for step in range(3)]
    assert sorted((row["attempt"], row["step"], row["n_ranks"]) for row in rows) == expected
    assert (folder.root / "report.html").exists()


def test_the_checkpoint_check_fails_its_job_for_a_bad_file(cluster, launch, tmp_path):
    save_file({"weight": torch.tensor([float("nan")])}, tmp_path / "bad model.safetensors")
    command = ("sbatch", "--parsable", launch / "verify.sbatch", "bad model.safetensors")
    assert cluster.wait(cluster.run(*command, cwd=tmp_path).strip())["ExitCode"] == "1:0"
    assert "non_finite" in logs(tmp_path)


# The script maps Slurm's ranks itself, as scripts that are started with srun alone do.
UNDER_SRUN = """
import os, torch, torch.distributed as dist
rank, store = int(os.environ["SLURM_PROCID"]), f"file://{os.getcwd()}/store"
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model(torch.tensor([rank + 1.0])).backward()
optimizer.step()
dist.barrier()
dist.destroy_process_group()
"""
SRUN = ["srun", "--nodes=2"]
RUN = [sys.executable, "-m", "distprobe", "run", "+probe=grads", "--"]


@pytest.mark.parametrize("launcher", [RUN + SRUN, SRUN + RUN], ids=["run srun", "srun run"])
def test_distprobe_run_merges_one_run_from_either_side_of_srun(cluster, tmp_path, launcher):
    cluster.run(*launcher, sys.executable, "-c", UNDER_SRUN, cwd=tmp_path)
    assert len(list(tmp_path.glob("runs/2*"))) == 1
    summary = pd.read_parquet(tmp_path / "runs/latest/summary.parquet").query("name == 'weight'")
    assert summary[["attempt", "mean", "n_ranks"]].values.tolist() == [[0, 1.5, 2]]
