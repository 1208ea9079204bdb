"""`distprobe steer` on a real two-rank job."""

import contextlib
import io
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from distprobe.cli import main
from tests.probe.jobs import Toy, attach, shards, summary, train
from tests.ranks import run_ranks

REQUESTS = {
    "misspelt": ["include=layer.1"],
    "accepted": ["probe=[params,activations]", "ranks=all", "include=[head,stem.bias]", "--at=4"],
    "too_late": ["steps=all", "--at=0"],
}


def steered_job(run_dir):
    model = DistributedDataParallel(Toy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    answers, opened, watching = {}, [], False

    def audit(event, args):
        if watching and event == "open" and threading.current_thread() is threading.main_thread():
            opened.extend([args[0]] if str(run_dir) in str(args[0]) else [])

    sys.addaudithook(audit)
    with attach(model, optimizer, run_dir, "activations", ranks=0, include="stem"):
        train(model, optimizer, 2)
        for name, words in REQUESTS.items() if dist.get_rank() == 0 else ():
            with contextlib.redirect_stderr(io.StringIO()) as errors:
                answers[name] = main(["steer", str(run_dir), *words]), errors.getvalue()
        dist.barrier()
        watching = True
        train(model, optimizer, 4)
        watching = False
    return answers, opened


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("steered")
    return run_dir, run_ranks(steered_job, 2, run_dir)


def test_every_rank_switches_at_the_same_step(job):
    assert job[1][0][0]["accepted"] == (0, "")
    found = {(row["step"], row["rank"], row["name"]) for row in shards(job[0])}
    names = ("head", "head.weight", "head.bias", "stem.bias")
    after = {(step, rank, name) for step in (4, 5) for rank in (0, 1) for name in names}
    assert found == {(step, 0, "stem") for step in range(4)} | after


def test_rows_from_before_the_switch_are_not_called_incomplete(job):
    assert all(row["complete"] for row in summary(job[0]).values())


def test_the_training_thread_opens_no_file(job):
    assert [opened for _, opened in job[1]] == [[], []]


def test_a_bad_request_is_refused_and_the_job_goes_on(job):
    answers = job[1][0][0]
    assert answers["misspelt"][0] == 2 and "did you mean 'layers.1'" in answers["misspelt"][1]
    assert answers["too_late"][0] == 2 and "has begun already" in answers["too_late"][1]


@pytest.mark.parametrize(
    ("word", "message"),
    [("steps=all", "no running rank"), ("sketch=0", "cannot change"), ("steps", "not key=value")],
)
def test_a_request_that_cannot_work_is_refused_at_once(job, capsys, word, message):
    assert main(["steer", str(job[0]), word]) == 2
    assert message in capsys.readouterr().err
