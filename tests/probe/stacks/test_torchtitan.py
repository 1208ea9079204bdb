"""torchtitan's trainer, held to what it prints and to its gathered tensors."""

import gc
import importlib
import sys
from types import ModuleType, SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import distprobe
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards, summary
from tests.probe.stacks import titan_jobs
from tests.probe.stacks.checks import norm_of
from tests.probe.stacks.titan_jobs import STEPS, Case
from tests.ranks import run_ranks

CASES = {
    "alone": (1, Case(accumulation=3)),
    "fsdp": (2, Case(accumulation=3)),
    "unchunked": (2, Case(chunked=False)),
    "replicas": (2, Case(accumulation=3, replicate=2)),
    "context": (2, Case(context=2)),
    "expert": (2, Case(expert=2)),
    "mixed": (4, Case(replicate=2, context=2, expert=2)),
}


def prepare():
    titan_jobs.prepare()
    importlib.import_module("torchtitan.trainer")
    # The trainer collects garbage as it starts. This makes that quick.
    gc.freeze()


def all_jobs(root):
    return {
        name: (titan_jobs.run(case, root, None)[0], *titan_jobs.run(case, root, root / name))
        for name, (world_size, case) in CASES.items()
        if world_size == dist.get_world_size()
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("titan")


@pytest.fixture(scope="module")
def results(root):
    groups = [run_ranks(all_jobs, size, root, prepare=prepare)[0] for size in (1, 2, 4)]
    return {name: result for group in groups for name, result in group.items()}


@pytest.mark.parametrize("name", CASES)
def test_every_step_is_what_it_prints_and_training_is_unchanged(root, results, name):
    plain, probed, messages = results[name]
    torch.testing.assert_close(probed, plain, rtol=0, atol=0)
    assert messages == []
    rows = summary(root / name)
    assert {key[0] for key in rows} == set(range(STEPS))
    for printed in probed:
        step = printed["step"] - 1
        loss = rows[step, "logged", "loss", "", 0]
        assert loss["module_type"] == "torchtitan"
        assert loss["mean"] == pytest.approx(printed["loss"], rel=1e-6)
        assert rows[step, "grad", "lm_head.weight", "", 0]["lr"] == printed["lr"]
        assert norm_of(rows, step, "unclipped_grad") == pytest.approx(printed["norm"], rel=1e-5)
        for (kind, slot), tensors in printed["tensors"].items():
            for key, tensor in tensors.items():
                row = rows[step, kind, key, slot, 0]
                assert row["complete"] and row["replicas_agree"] is not False
                assert_describes(row, tensor)


@pytest.mark.parametrize("name", ["expert", "mixed"])
def test_experts_are_shards_and_no_rank_is_accused(root, results, name):
    experts = [row for row in shards(root / name, kind="param") if "experts" in row["name"]]
    assert experts and {(row["layout"], row["n_shards"]) for row in experts} == {("global", 2)}
    findings = distprobe.open_run(root / name).diagnose().findings
    assert [finding.message for finding in findings if finding.severity == "error"] == []


def test_a_release_with_no_engine_has_its_steps_and_counts_a_chunked_loss_once(
    tmp_path, monkeypatch
):
    class Trainer:
        """Stands in for that of a release that cannot be installed beside the other."""

        model_parts, parallel_dims = (Toy(),), SimpleNamespace(pp_enabled=False)

        def forward_backward_step(self, x):
            hidden = self.model_parts[0](x)
            chunk = hidden.detach().requires_grad_()
            (loss := chunk.square().mean()).backward()
            (hidden * chunk.grad).sum().backward()
            return loss

    monkeypatch.setitem(sys.modules, "torchtitan.trainer", module := ModuleType("trainer"))
    module.Trainer, trainer, printed = Trainer, Trainer(), {}
    optimizer = torch.optim.SGD(trainer.model_parts[0].parameters(), 0.1)
    with attach(*trainer.model_parts, optimizer, tmp_path, "grads"):
        for trainer.step in (11, 12):
            printed[trainer.step - 1] = trainer.forward_backward_step(batch(0)).item()
            optimizer.step()
    assert {row["step"]: row["mean"] for row in shards(tmp_path, name="loss")} == printed
