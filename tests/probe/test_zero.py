"""DeepSpeed's ZeRO stages. It compiles C++ on first use, so it is not among the test extras."""

import importlib.util
import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from tests.probe.jobs import Toy, assert_describes, assert_sketches, attach, batch, shards, summary
from tests.ranks import run_ranks

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")
STAGES = range(4)


def job(stage, run_dir):
    import deepspeed

    with (
        warnings.catch_warnings(record=True) as caught,
        attach(None, None, run_dir) if run_dir else nullcontext(),
    ):
        warnings.simplefilter("always")
        model = Toy()
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": stage}}
        optimizer = torch.optim.Adam(model.parameters())
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        for step in range(3):
            loss = engine(batch(step, dist.get_rank())).square().mean()
            engine.backward(loss)
            engine.step()
    return loss.item(), [str(w.message) for w in caught if "distprobe" in str(w.message)]


def all_jobs(root):
    return [(job(stage, None), job(stage, root / str(stage))) for stage in STAGES]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("zero")
    return root, run_ranks(all_jobs, 2, root, env={"DS_ACCELERATOR": "cpu"})[0]


@pytest.mark.parametrize("stage", STAGES)
def test_rows_are_right_or_absent_with_a_reason(jobs, stage):
    (plain, _), (probed, messages) = jobs[1][stage]
    assert plain == probed
    rows, model = summary(jobs[0] / str(stage)), Toy()
    for rank in range(2):
        (model(batch(0, rank)).square().mean() / 2).backward()
    for name, parameter in model.named_parameters():
        assert_describes(rows[0, "param", name, "", 0], parameter)
        # Adam's first step moves each weight by the learning rate.
        assert rows[0, "update", name, "", 0]["abs_max"] == pytest.approx(1e-3, rel=1e-2)
        terms = shards(jobs[0] / str(stage), kind="local_grad", step=0, name=name)
        assert_sketches(sum(torch.tensor(term["sketch"]) for term in terms) / 2, parameter.grad)
        if stage == 0:
            assert_sketches(rows[0, "grad", name, "", 0]["sketch"], parameter.grad)
    if stage:
        assert not {key[1] for key in rows} & {"grad", "unclipped_grad", "optimizer_state"}
    assert ["DeepSpeed's ZeRO" in message for message in messages] == [True] * bool(stage)
