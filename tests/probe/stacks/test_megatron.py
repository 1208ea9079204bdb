"""Megatron-Core, held to what its optimizer reports and to its gathered tensors."""

import gc
import itertools

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distprobe
from tests.probe.jobs import summary
from tests.probe.stacks import megatron_jobs
from tests.probe.stacks.checks import assert_gathered, norm_of
from tests.probe.stacks.megatron_jobs import SKIPPED, STEPS, Case
from tests.ranks import run_ranks

TABLE = itertools.product((1, 2), ("fp32", "fp16"), (1, 3))
CASES = {
    **{"on{}-{}-by{}".format(*row): Case(*row) for row in TABLE},
    "undistributed": Case(distributed=False),
    "undistributed-fp16": Case(precision="fp16", distributed=False),
    "overlap": Case(precision="bf16", overlap=True),
    "per-token": Case(per_token=True),
    "sequence": Case(tensor=2, sequence=True),
    "experts": Case(expert=2, n_experts=4),
    "copied-experts": Case(4, accumulation=1, distributed=False, expert=2, n_experts=2),
    "split-experts": Case(4, accumulation=1, tensor=2, sequence=True, expert=2, n_experts=2),
    "tensor-and-data": Case(4, tensor=2, overlap=True),
    "pipeline-and-data": Case(4, "fp16", pipeline=2),
}
# In these, `attach` is given the model and the optimizer. In the rest it finds them.
BY_HAND = ("on2-fp16-by3", "overlap", "experts")


def prepare():
    megatron_jobs.prepare()
    # Each `attach` scans the heap, and need not look through the libraries.
    gc.freeze()


def all_jobs(root):
    return {
        name: (
            megatron_jobs.run(case, None, by_hand=False)[0],
            *megatron_jobs.run(case, root / name, by_hand=name in BY_HAND),
        )
        for name, case in CASES.items()
        if case.world_size == dist.get_world_size()
    }


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("megatron")


@pytest.fixture(scope="module")
def results(root):
    """Each job's results, by rank."""
    found = {}
    for world_size in (1, 2, 4):
        for rank in run_ranks(all_jobs, world_size, root, prepare=prepare):
            for name, result in rank.items():
                found.setdefault(name, []).append(result)
    return found


def trained_loss(case, reports):
    losses = [loss for report in reports for loss in report["losses"]]
    if case.per_token:
        return sum(loss["sum"] for loss in losses) / sum(loss["n"] for loss in losses)
    return np.mean([loss["sum"] / loss["n"] for loss in losses])


@pytest.mark.parametrize("name", CASES)
def test_training_is_unchanged_and_every_step_is_what_megatron_reports(root, results, name):
    case, rows = CASES[name], summary(root / name)
    for plain, probed, messages in results[name]:
        torch.testing.assert_close(probed, plain, rtol=0, atol=0, equal_nan=True)
        assert messages == []
    assert {key[0] for key in rows} == set(range(STEPS))
    last_stage = case.world_size - case.world_size // case.pipeline
    for step, reports in enumerate(zip(*(probed for _, probed, _ in results[name]), strict=True)):
        report, loss = reports[0], rows[step, "logged", "loss", "", last_stage]
        assert loss["mean"] == pytest.approx(trained_loss(case, reports), rel=1e-6)
        gradients = [row for key, row in rows.items() if key[:2] == (step, "grad")]
        scale = report["scale"] if case.precision == "fp16" else None
        assert {(row["lr"], row["loss_scale"]) for row in gradients} == {(report["lr"], scale)}
        assert report["applied"] == (case.precision != "fp16" or step != SKIPPED)
        if report["applied"]:
            assert norm_of(rows, step, "unclipped_grad") == pytest.approx(report["norm"], rel=1e-5)
        else:
            assert sum(row["n_nan"] + row["n_inf"] for row in gradients) > 0


@pytest.mark.parametrize("name", CASES)
def test_the_summary_describes_the_gathered_tensors(root, results, name):
    case, rows = CASES[name], summary(root / name)
    by_rank = [probed for _, probed, _ in results[name]]
    for rank, step in itertools.product(
        range(0, case.world_size, case.world_size // case.pipeline), range(STEPS)
    ):
        for (kind, slot), tensors in by_rank[rank][step]["tensors"].items():
            for key, tensor in tensors.items():
                if key == "output_layer.weight" and "grad" in kind:
                    # The gradient of a tied embedding is given once, on the first stage.
                    assert (step, kind, key, slot, rank) not in rows
                    continue
                row = rows[step, kind, key, slot, rank]
                assert row["complete"] and row["replicas_agree"] is not False
                assert_gathered(row, tensor)


def test_copies_of_an_expert_are_compared_as_replicas(root, results):
    rows = summary(root / "copied-experts")
    experts = [row for key, row in rows.items() if key[1] == "param" and ".experts." in key[2]]
    assert experts and {row["replicas_agree"] for row in experts} == {True}


@pytest.mark.parametrize("name", ["overlap", *(n for n in CASES if "experts" in n or "data" in n)])
def test_a_healthy_job_has_no_error(root, results, name):
    findings = distprobe.open_run(root / name).diagnose().findings
    assert [finding.message for finding in findings if finding.severity == "error"] == []
