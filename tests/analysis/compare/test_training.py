"""Real jobs that differ in one thing: a fault is placed, and rounding is close."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn

import distprobe
from distprobe import open_run
from tests.analysis.compare.jobs import train
from tests.ranks import run_ranks

STEPS = 12


def place(comparison):
    assert comparison.verdict == "diverged"
    return comparison.first.step, comparison.first.kind, comparison.first.name


def statuses(comparison):
    return {(row["kind"], row["name"]): row["status"] for row in comparison.overview.to_pylist()}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return open_run(train(tmp_path_factory.mktemp("base"), n_steps=STEPS))


def other_epsilon(model):
    model.layers[1].norm.eps = 1e-3


def nearly_the_epsilon(model):
    model.layers[1].norm.eps = 2e-5


def other_scale(model):
    model.layers[1].scale = 1.001


def wrong_backward(model):
    model.layers[1].wrong_gradient = 1.01


def swapped_shards(model):
    weight = model.layers[1].up.weight
    weight.copy_(torch.cat(weight.chunk(2)[::-1]))


def test_the_same_job_twice_is_identical(base, tmp_path):
    comparison = base.compare(train(tmp_path))
    assert (comparison.verdict, comparison.first) == ("identical", None)
    assert set(comparison.tensors["distance"].to_pylist()) == {0}
    assert comparison.notes == (f"only A has steps 4-{STEPS - 1}",)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"change": other_epsilon}, (0, "activation", "layers.1")),
        ({"change": nearly_the_epsilon}, (0, "activation", "layers.1")),
        ({"change": other_scale}, (0, "activation", "layers.1")),
        ({"change": wrong_backward}, (0, "local_grad", "layers.1.up.bias")),
        ({"change": wrong_backward, "accumulate": 2}, (0, "unclipped_grad", "layers.1.up.bias")),
        ({"change": swapped_shards}, (0, "param", "layers.1.up.weight")),
        ({"lr": 0.0101}, (0, "update", "embed.weight")),
        ({"lr": 0.0101, "accumulate": 2}, (0, "update", "embed.weight")),
        ({"lr": 0.0101, "accumulate": 2, "probes": "grads"}, (1, "grad", "head.bias")),
        ({"lr": 0.02, "probes": "params"}, (1, "param", "embed.weight")),
        ({"other_data_from": 2}, (2, "input", "model")),
        ({"other_data_from": 2, "steps": 0}, (2, "logged", "loss")),
        ({"lr": 0.011, "probes": "activations"}, (1, "activation", "layers.0")),
        ({"other_data_from": 2, "probes": "activations"}, (2, "activation", "layers.0")),
        (
            {"other_data_from": 2, "autocast": torch.bfloat16, "probes": "grads"},
            (2, "grad", "head.bias"),
        ),
    ],
)
def test_a_difference_is_placed_at_its_step_and_tensor(base, tmp_path, keys, expected):
    assert place(base.compare(train(tmp_path, n_steps=3, **keys))) == expected


def test_a_loss_not_divided_by_the_accumulation_steps_shows_as_that_factor(base, tmp_path):
    comparison = base.compare(train(tmp_path, accumulate=4, divide=False, probes="grads"))
    assert place(comparison) == (0, "grad", "head.bias")
    assert comparison.first.distance == pytest.approx(0.75, rel=1e-5)
    assert comparison.first.cosine == pytest.approx(1)
    assert comparison.first.message == "B's is 4 times A's, in the same direction"


def test_a_changed_epsilon_is_found_in_gradients_alone_across_splits(base, tmp_path):
    other = train(tmp_path, change=other_epsilon, accumulate=2, probes="grads", n_steps=1)
    assert place(base.compare(other))[:2] == (0, "grad")


def test_accumulation_is_close_and_noise_does_not_count(base, tmp_path):
    comparison = base.compare(train(tmp_path, accumulate=4, n_steps=STEPS))
    assert (comparison.verdict, comparison.first) == ("close", None)
    rows = comparison.tensors.to_pylist()
    noise = [row for row in rows if row["name"] == "layers.0.k.bias" and row["step"] == 1]
    counted = {row["kind"] for row in noise if row["status"] != "pooled"}
    assert counted == {"param", "unclipped_grad", "grad", "update", "optimizer_state"}
    assert all(
        row["status"] == "noise" and row["distance"] > 0.1
        for row in noise
        if row["kind"] in counted
    )
    # The last micro-batch's loss is not the batch's.
    assert statuses(comparison)["logged", "loss"] == "pooled"
    for row in rows:
        if row["kind"] == "activation" and row["step"] == 0:
            assert (row["status"], row["distance"]) == ("pooled", None)
            assert row["rms_a"] == pytest.approx(row["rms_b"], rel=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"accumulate": 2, "probes": "params"},
        {"accumulate": 2, "probes": ["updates", "optimizer"]},
        {"accumulate": 2, "probes": "grads", "steps": "0-:5"},
        {"accumulate": 2, "steps": "7-"},
        {"fused": True},
        {"fused": True, "steps": "5,9"},
        {"autocast": torch.bfloat16},
    ],
)
def test_rounding_alone_is_close(base, tmp_path, keys):
    assert base.compare(train(tmp_path, n_steps=STEPS, **keys)).verdict == "close"


def test_a_bias_before_batch_norm_may_wander_but_its_epsilon_may_not_change(tmp_path):
    def job(name, shuffle, eps=1e-5):
        torch.manual_seed(0)
        norm = nn.BatchNorm1d(32, eps=eps)
        model = nn.Sequential(nn.Linear(8, 32), norm, nn.Tanh(), nn.Linear(32, 4))
        # Summing the hidden units in another order is rounding and nothing else.
        order = torch.arange(32).flip(0) if shuffle else torch.arange(32)
        model[3].forward = lambda x: x[:, order] @ model[3].weight[:, order].T + model[3].bias
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        with distprobe.attach(model, optimizer, probes="all", run_dir=tmp_path / name, merge=False):
            for _ in range(6):
                model(torch.randn(16, 8)).square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return open_run(tmp_path / name)

    base = job("a", False)
    comparison = base.compare(job("b", True))
    assert comparison.verdict == "close"
    rows = comparison.overview.to_pylist()
    assert (
        next(r for r in rows if (r["kind"], r["name"]) == ("activation", "0"))["max_distance"]
        > 1e-3
    )
    assert place(base.compare(job("c", True, 1e-4))) == (0, "activation", "1")


def _on_ranks(root):
    for layout in ("ddp", "fsdp", "fsdp_tp"):
        train(root / layout, layout=layout, n_steps=6)
    train(root / "data", layout="fsdp_tp", other_data_from=2, n_steps=3)
    train(root / "swapped", layout="fsdp_tp", change=swapped_shards, n_steps=1)
    train(root / "epsilon", layout="fsdp", change=other_epsilon, n_steps=1)


def test_layouts_are_close_and_faults_are_placed_across_them(base, tmp_path):
    run_ranks(_on_ranks, 4, tmp_path)
    ddp, both = open_run(tmp_path / "ddp"), open_run(tmp_path / "fsdp_tp")
    for a, b in ((base, ddp), (base, both), (ddp, both)):
        comparison = a.compare(b)
        assert (comparison.verdict, comparison.only_a, comparison.only_b) == ("close", (), ())
        assert statuses(comparison)["activation", "layers.1"] == "pooled"
    # These two split the batch alike, so their activations count.
    comparison = ddp.compare(tmp_path / "fsdp")
    assert comparison.verdict == "close"
    assert statuses(comparison)["activation", "layers.1"] == "close"
    assert place(ddp.compare(tmp_path / "epsilon")) == (0, "activation", "layers.1")

    comparison = base.compare(tmp_path / "data")
    assert place(comparison)[:2] == (2, "unclipped_grad")
    assert "the batches of step 2 differ too, by their pooled statistics" in comparison.notes
    shutil.rmtree(open_run(tmp_path / "swapped").path / "shards")
    comparison = ddp.compare(tmp_path / "swapped")
    assert place(comparison) == (0, "param", "layers.1.up.weight")
    assert "same values in another order" in comparison.first.message


def test_distances_and_cosines_are_near_the_true_ones(tmp_path):
    exact, rounded = [], []
    a = train(tmp_path / "a", probes="grads", gradients=exact)
    b = train(tmp_path / "b", probes="grads", gradients=rounded, autocast=torch.bfloat16)
    errors = []
    for row in open_run(a).compare(b).tensors.to_pylist():
        if row["kind"] == "grad":
            x, y = (run[row["step"]][row["name"]].ravel().astype(float) for run in (exact, rounded))
            norms = np.linalg.norm(x), np.linalg.norm(y)
            errors.append(row["distance"] / (np.linalg.norm(x - y) / max(norms)) - 1)
            assert 1 - row["cosine"] == pytest.approx(1 - x @ y / np.prod(norms), rel=1)
    assert len(errors) > 100
    assert np.mean(np.abs(errors) < 0.3) >= 0.95
    assert abs(np.mean(errors)) < 0.05


@pytest.mark.parametrize("sketch", [0, 16])
def test_without_sketches_of_one_size_statistics_bound_the_distance(base, tmp_path, sketch):
    assert base.compare(train(tmp_path / "same", sketch=sketch, n_steps=1)).verdict == "identical"
    comparison = base.compare(
        train(tmp_path / "b", sketch=sketch, change=wrong_backward, n_steps=1)
    )
    assert place(comparison) == (0, "local_grad", "layers.1.up.bias")
    assert comparison.first.distance == pytest.approx(1 - 1 / 1.01, rel=1e-3)
    assert comparison.first.cosine is None
    assert any("lower bounds" in note for note in comparison.notes)


def test_a_step_that_both_scalers_skip_does_not_count(tmp_path):
    def job(name, accumulate):
        torch.manual_seed(0)
        model, inputs = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4)), torch.randn(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=2.0**-12)
        with distprobe.attach(
            model, optimizer, probes="grads", run_dir=tmp_path / name, merge=False
        ):
            for _ in range(3):
                for part in inputs.chunk(accumulate):
                    with torch.autocast("cpu", torch.float16):
                        loss = model(part).float().square().sum() / 16
                    scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        return open_run(tmp_path / name)

    a, b = job("a", 1), job("b", 4)
    counts = [run.summary(step=0, kind="grad")["n_inf"].to_pylist() for run in (a, b)]
    assert counts[0] != counts[1]
    assert a.compare(b).verdict == "close"
