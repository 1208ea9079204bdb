"""Ray's workers under `distprobe run`, held to the same job on plain ranks with no probe."""

import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

import distprobe
from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import assert_describes
from tests.probe.stacks import ray_jobs
from tests.ranks import run_ranks
from tests.stacks import FOLDER

# In the order of their attempts.
JOBS = ("train", "actors")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("ray")
    paths = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[3]), str(FOLDER)])
    run = [sys.executable, "-m", "distprobe", "run", "+probe=[params,grads]", "run_dir=run", "--"]
    # Ray's sockets lie in this folder, and a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as short:
        done = subprocess.run(
            [*run, sys.executable, ray_jobs.__file__, root],
            cwd=root,
            env=os.environ
            | ray_jobs.environment(root)
            | {"PYTHONPATH": paths, "RAY_TMPDIR": short},
            capture_output=True,
            text=True,
            timeout=400,
        )
    assert done.returncode == 0, done.stdout + done.stderr
    return root


@pytest.fixture(scope="module")
def plain():
    return run_ranks(ray_jobs.without_ray, 2)


@pytest.mark.parametrize("job", JOBS)
def test_training_is_unchanged_and_every_step_has_its_rows(root, plain, job):
    probed = [pickle.loads((root / f"{job}{rank}.pickle").read_bytes()) for rank in range(2)]
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)
    found = distprobe.open_run(root / "run").summary(attempt=JOBS.index(job)).to_pylist()
    rows = {(row["step"], row["kind"], row["name"]): row for row in found}
    for step, reports in enumerate(zip(*plain, strict=True)):
        loss = np.mean([report["loss"] for report in reports])
        assert rows[step, "logged", "loss"]["mean"] == pytest.approx(loss, rel=1e-6)
        for key, tensor in reports[0]["tensors"].items():
            assert rows[(step, *key)]["complete"] and rows[(step, *key)]["replicas_agree"]
            assert_describes(rows[(step, *key)], tensor)


def test_only_the_workers_join_and_they_end_as_finished(root):
    folder = open_folder(root / "run")
    assert [
        [(rank.rank, rank.status) for rank in read_ranks(folder, attempt.attempt)]
        for attempt in read_attempts(folder)
    ] == [[(0, "finished"), (1, "finished")]] * len(JOBS)


def test_ray_trains_checkpoints_are_checked_where_it_keeps_them(root):
    rows = distprobe.open_run(root / "run").checkpoints().to_pylist()
    kept = sorted(root.glob("*/checkpoint_*/model.pt"))
    assert len(kept) == ray_jobs.STEPS
    assert {(row["checkpoint"], row["matches_live"], row["weights_step"]) for row in rows} == {
        (str(file), True, step) for step, file in enumerate(kept)
    }


def test_an_exception_that_ray_train_catches_is_recorded_as_a_failure(tmp_path):
    env = ray_jobs.environment(tmp_path) | {"RAY_RAYLET_PID": "1"}
    (record,) = run_ranks(ray_jobs.crash_on_ray_trains_thread, 1, tmp_path / "run", env=env)
    assert (record.status, record.exception) == ("failed", "ValueError: no more data")
