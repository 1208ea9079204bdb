"""The flight recorder writes only around a breakage, with what it takes to replay it."""

import pytest
import torch
from torch import nn

import distprobe
from tests.probe.jobs import Toy, attach, batch, bits, shards


def dropout_model():
    return nn.Sequential(nn.Dropout(0.5), Toy())


def fly(run_dir, factor=None, model=None, steps=14, **keys):
    """Train, with the batch of step 8 multiplied by `factor`."""
    model = model or dropout_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    with attach(model, optimizer, run_dir, ["grads", "activations"], flight=3, **keys) as probe:
        for step in range(steps):
            loss = model(batch(step) * (factor if factor and step == 8 else 1)).square().mean()
            probe.log("loss", loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def steps(run_dir, kind):
    return sorted({row["step"] for row in shards(run_dir, kind=kind)})


def test_a_healthy_job_writes_its_logged_values_alone(tmp_path):
    fly(tmp_path)
    assert [row["name"] for row in shards(tmp_path)] == ["loss"] * 14
    assert not (tmp_path / "tensors").exists()


@pytest.mark.parametrize("factor", [100.0, float("nan")])
def test_the_steps_around_a_spike_or_a_nan_are_written(tmp_path, factor):
    fly(tmp_path, factor, flight_after=1)
    assert steps(tmp_path, "grad") == steps(tmp_path, "input") == [6, 7, 8, 9]
    assert len(steps(tmp_path, "logged")) == 14


def test_the_saved_batch_and_random_state_replay_the_step(tmp_path):
    fly(tmp_path, 100.0)
    run, model = distprobe.open_run(tmp_path), dropout_model()
    inputs = torch.from_numpy(run.tensor("model", step=8, kind="input"))
    state = run.tensor("model", step=8, kind="random_state", slot="cpu")
    torch.set_rng_state(torch.from_numpy(state))
    (logged,) = shards(tmp_path, name="loss", step=8)
    assert model(inputs).square().mean().item() == pytest.approx(logged["mean"], rel=1e-5)


def test_stop_on_nan_ends_the_job_before_the_update_and_saves_the_weights(tmp_path):
    model = dropout_model()
    with pytest.raises(distprobe.NonFiniteError, match=r"step 8, rank 0: the gradient of 1\.head"):
        fly(tmp_path / "run", float("inf"), model, stop_on_nan=True, on_error="warn")
    expected = dropout_model()
    fly(tmp_path / "sound", None, expected, steps=8)
    assert bits(model) == bits(expected)
    assert steps(tmp_path / "run", "grad") == [6, 7, 8]
    saved = distprobe.open_run(tmp_path / "run").tensor("1.stem.weight", step=8, kind="param")
    assert torch.equal(torch.from_numpy(saved), model[1].stem.weight)


def test_a_constant_mask_and_a_skipped_overflow_are_no_breakage(tmp_path):
    model, scaler = Toy(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-9)
    with attach(model, optimizer, tmp_path, "grads", flight=3, stop_on_nan=True) as probe:
        for step in range(5):
            probe.log("mask", torch.tensor([0, float("-inf")]))
            loss = model(batch(0)).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update(3e38 if step == 1 else 1024.0)
            optimizer.zero_grad()
    assert steps(tmp_path, "grad") == []


def test_a_job_that_crashes_leaves_its_last_steps(tmp_path):
    with pytest.raises(TypeError):
        fly(tmp_path, "text")
    assert steps(tmp_path, "grad") == [5, 6, 7]
