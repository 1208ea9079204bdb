"""At every step, the step's number, loss, learning rate and gradient norm are the trainer's own.

The stacks that shard a model in their own way are held to the same in their own test files.
"""

import gc
import importlib
import itertools
import math

import pytest

from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from tests.probe.jobs import attach, summary
from tests.probe.trainer_jobs import STEPS, TRAINERS
from tests.ranks import run_ranks

CASES = list(itertools.product(TRAINERS, (1, 3), ("fp32", "scaled")))


def folder_of(root, case):
    return root / "-".join(map(str, case))


def all_jobs(root):
    reports = {}
    for case in CASES:
        name, accumulation, precision = case
        with attach(None, None, folder_of(root, case), ["grads", "unclipped_grads"]):
            reports[case] = TRAINERS[name][0](root / "output", accumulation, precision == "scaled")
    return reports


def import_trainers():
    for name in ("transformers.trainer", "trl.trainer.sft_trainer", "lightning"):
        importlib.import_module(name)
    gc.freeze()


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def jobs(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("trainers")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    # One rank imports each trainer while a probe is open, and two ranks find them imported.
    keys = {
        "timeout": 550,
        "env": offline,
        "prepare": import_trainers if request.param > 1 else None,
    }
    return root, run_ranks(all_jobs, request.param, root, **keys)[0]


def captured(run_dir):
    """Each step's loss, learning rate, and gradient norm or None if it is not finite."""
    steps = {}
    for row in summary(run_dir).values():
        assert row["complete"]
        steps.setdefault(row["step"], {}).setdefault(row["kind"], []).append(row)
    found = {}
    for step, kinds in steps.items():
        ((name, loss),) = [(row["name"], row["mean"]) for row in kinds["logged"]]
        (rate,) = {row["lr"] for row in kinds["grad"]} - {None}
        gradients = [row for row in kinds["unclipped_grad"] if row["numel"]]
        broken = any(row["n_nan"] or row["n_inf"] for row in gradients)
        norm = None if broken else math.hypot(*(row["l2"] for row in gradients))
        found[step] = name, loss, rate, norm
    return found


@pytest.mark.parametrize(("name", "accumulation", "precision"), CASES)
def test_our_numbers_are_those_that_the_trainer_reports(jobs, name, accumulation, precision):
    root, reports = jobs
    case = name, accumulation, precision
    report, run_dir = reports[case], folder_of(root, case)
    assert list(report) == list(range(STEPS))
    assert math.isfinite(report[0][2]) == (precision == "fp32") and report[STEPS - 1][2] > 0
    assert captured(run_dir) == {
        step: (
            "loss",
            pytest.approx(loss, rel=1e-5, abs=1e-7),
            rate,
            pytest.approx(norm, rel=1e-5) if math.isfinite(norm) else None,
        )
        for step, (loss, rate, norm) in report.items()
    }
    sources = {record.loss_source for record in read_ranks(open_folder(run_dir), 0)}
    assert sources == {TRAINERS[name][1]}
