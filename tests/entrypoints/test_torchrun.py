"""The entrypoints under the real launcher, and installed outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import duckdb
import pandas as pd
import pytest

from tests.workload.jobs import SMALL

CHECKOUT = Path(__file__).parents[2]


def torchrun(folder, ranks, *arguments, env=None):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [*launcher, f"--nproc_per_node={ranks}", *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_readme_command_leaves_a_run_that_pandas_and_duckdb_read(tmp_path):
    job = torchrun(tmp_path, 8, "-m", "distprobe.capture", "+probe=grads")
    assert job.returncode == 0 and "Warning" not in job.stderr, job.stderr
    run = tmp_path / "runs/latest"
    assert job.stdout.count("training 332,928 parameters") == 1
    assert job.stdout.count("distprobe show") == 1
    shards = pd.read_parquet(run / "shards")
    grads = shards[shards.kind == "grad"]
    assert len(grads) == 8 * 20 * 45 and set(grads["rank"]) == set(range(8))
    query = f"select count(*) from '{run}/shards/**/*.parquet'"
    assert duckdb.sql(query).fetchall() == [(len(shards),)]
    summary = pd.read_parquet(run / "summary.parquet")
    assert summary.query("kind == 'grad'")[["complete", "replicas_agree"]].all(axis=None)
    losses = summary.query("name == 'loss'").sort_values("step")["mean"].tolist()
    assert len(losses) == 20 and losses[-1] < losses[0] - 0.5
    assert pd.read_parquet(run / "checkpoints.parquet").matches_live.tolist() == [True] * 45

    (run / "summary.parquet").unlink()
    merged = torchrun(tmp_path, 2, "-m", "distprobe.merge")
    assert merged.returncode == 0 and merged.stdout.count("distprobe show") == 1, merged.stderr
    assert len(pd.read_parquet(run / "summary.parquet")) == len(summary)


def test_bad_configuration_is_said_once_for_all_ranks(tmp_path):
    job = torchrun(tmp_path, 4, "-m", "distprobe.capture", "+probe=gards")
    assert job.returncode != 0
    assert job.stderr.count("unknown probe 'gards'; did you mean 'grads'?") == 1
    assert "exitcode  : 2" in job.stderr and "capture.py" not in job.stderr


DDP_SCRIPT = """
import sys, torch
assert sys.argv[1:] == ["--lr", "0.1", "--", "a=b"], sys.argv
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
model(torch.full((2,), 1.0 + torch.distributed.get_rank())).sum().backward()
optimizer.step()
torch.distributed.destroy_process_group()
"""


def test_a_script_runs_when_torchrun_drops_the_dashes(tmp_path):
    (tmp_path / "train.py").write_text(DDP_SCRIPT)
    command = ["--", "train.py", "--lr", "0.1", "--", "a=b"]
    job = torchrun(tmp_path, 2, "-m", "distprobe.capture", *command)
    assert job.returncode == 0, job.stderr
    summary = pd.read_parquet(tmp_path / "runs/latest/summary.parquet")
    row = summary.query("kind == 'grad' and name == 'weight'").iloc[0]
    assert (row["mean"], row.n_ranks, row.replicas_agree) == (1.5, 2, True)


CRASHES_ONCE = """
import os, sys
from torch.optim.optimizer import register_optimizer_step_pre_hook
from distprobe import capture

def crash(optimizer, *args):
    steps.append(1)
    if len(steps) == 4 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(1)

steps = []
register_optimizer_step_pre_hook(crash)
sys.exit(capture.main())
"""


def test_an_elastic_restart_resumes_the_built_in_job(tmp_path):
    (tmp_path / "crash.py").write_text(CRASHES_ONCE)
    keys = [*SMALL, "train.save_every=2", "run_dir=run"]
    job = torchrun(tmp_path, 2, "--max-restarts=1", "crash.py", *keys)
    assert job.returncode == 0, job.stderr
    assert set(pd.read_parquet(tmp_path / "run/shards").query("attempt == 1").step) == {2, 3}


def check(*command, cwd):
    job = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr


@pytest.mark.parametrize(("source", "ranks"), [("wheel", 2), ("git", 1)])
def test_the_installed_package_runs_outside_the_checkout(tmp_path, source, ranks):
    copy, site = tmp_path / "source", tmp_path / "site"
    for name in ("distprobe", "conf", "launch"):
        shutil.copytree(CHECKOUT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, copy)
    pip, offline = (
        [sys.executable, "-m", "pip"],
        ["--no-deps", "--no-index", "--no-build-isolation"],
    )
    if source == "wheel":
        check(*pip, "wheel", *offline, "--wheel-dir", tmp_path, copy, cwd=tmp_path)
        requirement = next(tmp_path.glob("*.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for command in (
            ["init"],
            ["add", "."],
            [*identity, "commit", "--no-gpg-sign", "-m", "Copy"],
        ):
            check("git", *command, cwd=copy)
        requirement = f"git+{copy.as_uri()}"
    check(*pip, "install", *offline, "--target", site, requirement, cwd=tmp_path)
    shutil.rmtree(copy)

    # The checkout may be installed too, so prove that the job takes nothing from it.
    (site / "sitecustomize.py").write_text(
        "import sys\nsys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in repr(f)]"
    )
    keys = ["+probe=grads", "train.max_steps=2"]
    job = torchrun(tmp_path, ranks, "-m", "distprobe.capture", *keys, env={"PYTHONPATH": str(site)})
    assert job.returncode == 0, job.stderr
    assert pd.read_parquet(tmp_path / "runs/latest/checkpoints.parquet").matches_live.all()
