"""Jobs that are parallel by hand, each with a fault and without it, on two real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import distprobe
from tests.probe.jobs import Toy, attach, batch
from tests.ranks import run_ranks

STEPS = 8


def train(model, optimizer, run_dir, reduce=lambda step: None, after=lambda step: None):
    with attach(model, optimizer, run_dir, "health"):
        for step in range(STEPS):
            optimizer.zero_grad()
            (model(batch(step, dist.get_rank())) - 1).square().mean().backward()
            reduce(step)
            optimizer.step()
            after(step)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.01)


def summed_by_hand(run_dir, left_out, own_seed=()):
    model = Toy()
    if own_seed:
        torch.manual_seed(dist.get_rank())
        nn.init.normal_(model.layers[0].up.weight, std=0.2)

    def reduce(step):
        for name, weight in model.named_parameters():
            if not name.startswith(left_out + own_seed):
                dist.all_reduce(weight.grad)

    train(model, sgd(model), run_dir, reduce)


def averaged(run_dir, wrap):
    model = Toy()

    def average(step):
        for weight in model.parameters() if step % 3 == 2 else ():
            dist.all_reduce(weight.data.div_(2))

    if not wrap:
        return train(model, sgd(model), run_dir, after=average)
    with (wrapped := DistributedDataParallel(model)).no_sync():
        return train(wrapped, sgd(model), run_dir, after=average)


def gathered(run_dir, late):
    class Lazy(ZeroRedundancyOptimizer):
        def _sync_params(self):
            pass

    model = Toy()
    wrapped = DistributedDataParallel(model)
    optimizer = Lazy(model.parameters(), torch.optim.SGD, lr=0.01)

    def gather(module, *_):
        for weight in module.parameters():
            dist.broadcast(weight.data, optimizer._param_to_rank[weight])

    for module in (model.stem, *model.layers, model.head):
        is_late = late and module is model.layers[1]
        (module.register_forward_hook if is_late else module.register_forward_pre_hook)(gather)
    train(wrapped, optimizer, run_dir)
    return 1 - optimizer._param_to_rank[model.layers[1].norm.weight]


def hooked(run_dir, before_reduction):
    model, calls = DistributedDataParallel(Toy()), []

    def hook(_, bucket):
        calls.append(None)
        odd = len(calls) > 4 and dist.get_rank() == 1
        if odd and before_reduction:
            bucket.buffer().zero_()
        reduced = allreduce_hook(None, bucket)
        return reduced.then(lambda f: f.value() * 0) if odd and not before_reduction else reduced

    model.register_comm_hook(None, hook)
    train(model, sgd(model), run_dir)


JOBS = {
    "summed": (summed_by_hand, ()),
    "split_layer": (summed_by_hand, (), ("layers.0.up",)),
    "local_sgd": (averaged, True),
    "local_sgd_by_hand": (averaged, False),
    "gathered": (gathered, False),
    "norm_left_out": (summed_by_hand, ("layers.1.norm",)),
    "norms_left_out": (summed_by_hand, ("layers.0.norm", "layers.1.norm")),
    "never_summed": (summed_by_hand, ("",)),
    "gathered_late": (gathered, True),
    "zeros_arrive": (hooked, False),
    "rank_dropped": (hooked, True),
}


def _on_ranks(root):
    return {name: job(root / name, *arguments) for name, (job, *arguments) in JOBS.items()}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("by_hand")
    returned = run_ranks(_on_ranks, 2, root)[0]
    return lambda name: (distprobe.open_run(root / name).diagnose(), returned[name])


@pytest.mark.parametrize("name", list(JOBS)[:5])
def test_a_healthy_job_is_not_accused(jobs, name):
    diagnosis, _ = jobs(name)
    assert (diagnosis.findings, diagnosis.failed) == ((), ())


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        (
            "norm_left_out",
            ("error", "replica_drift", 0, (0, 1), "layers.1.norm.weight"),
            "not the same on all",
        ),
        (
            "norms_left_out",
            ("warning", "replica_drift", 0, (0, 1), "layers.0.norm.weight"),
            "not the same on all",
        ),
        (
            "never_summed",
            ("warning", "replica_drift", 0, (0, 1), "stem.weight"),
            "not the same on all",
        ),
        ("zeros_arrive", ("error", "unsynced_grads", 4, (1,), "head.bias"), "all zeros on rank 1"),
        ("rank_dropped", ("error", "bad_reduction", 4, (1,), "head.bias"), "leaves out rank 1"),
    ],
)
def test_a_fault_is_the_first_finding(jobs, name, expected, words):
    first = jobs(name)[0].findings[0]
    assert (first.severity, first.rule, first.step, first.ranks, first.name) == expected
    assert words in first.message


def test_a_weight_that_is_gathered_late_is_a_step_behind_on_the_rank_that_does_not_own_it(jobs):
    diagnosis, behind = jobs("gathered_late")
    (found,) = diagnosis.findings
    assert (found.step, found.ranks, found.name) == (1, (behind,), "layers.1.norm.weight")
    assert "a step behind" in found.message
