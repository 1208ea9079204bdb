"""Whole tensors: saved on request, within a budget, and joined across shards."""

import hashlib

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import distprobe
from distprobe import DistprobeWarning, InputError
from tests.probe import test_layouts
from tests.probe.jobs import Toy, attach, batch, shards, train, whole
from tests.ranks import run_ranks

LAYOUTS = ["ddp", "fsdp", "fsdp_tp", "sequence_parallel"]
PROBES = {"grads": {"tensors": True, "directions": True}, "inputs": {"tensors": True}}


def sharded_jobs(root):
    gradients = {}
    for name in LAYOUTS:
        raw = Toy()
        model, dp_rank = test_layouts.LAYOUTS[name](raw)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
        with attach(model, optimizer, root / name, PROBES):
            model(batch(0, dp_rank)).sum().backward()
            gradients[name] = {key: whole(p.grad).numpy() for key, p in raw.named_parameters()}
            optimizer.step()
    return gradients


def test_joined_tensors_and_directions_equal_the_gathered_gradient(tmp_path):
    for layout, gradients in run_ranks(sharded_jobs, 4, tmp_path)[0].items():
        run = distprobe.open_run(tmp_path / layout)
        for name, gradient in gradients.items():
            if layout == "sequence_parallel" and (".norm." in name or "down.bias" in name):
                np.testing.assert_allclose(run.tensor(name, step=0), gradient, atol=1e-5)
                continue
            np.testing.assert_array_equal(run.tensor(name, step=0), gradient)
            np.testing.assert_array_equal(run.tensor(name, step=0, directions=True), gradient > 0)
    run = distprobe.open_run(tmp_path / "fsdp")
    np.testing.assert_array_equal(run.tensor("model", step=0, kind="input", rank=2), batch(0, 2))
    with pytest.raises(InputError, match="ranks 0-3 each have their own input"):
        run.tensor("model", step=0, kind="input")
    next((tmp_path / "fsdp/tensors").rglob("rank-00001-*")).unlink()
    with pytest.raises(InputError, match="needs 4 pieces"):
        run.tensor("stem.weight", step=0)


def test_files_are_plain_safetensors_with_the_loss_scale_divided_out(tmp_path):
    model, twin, scaler = Toy(), Toy(), torch.amp.GradScaler("cpu")
    twin(batch(0)).sum().backward()
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    probes = {"grads": {"tensors": True, "md5": True}}
    with attach(model, optimizer, tmp_path, probes, include="head.weight"):
        scaler.scale(model(batch(0)).sum()).backward()
        scaler.step(optimizer)
    (saved,) = load_file(next(tmp_path.glob("tensors/**/*.safetensors"))).values()
    assert torch.equal(saved, twin.head.weight.grad)
    assert shards(tmp_path)[0]["md5"] == hashlib.md5(saved.numpy().tobytes()).hexdigest()


def test_bfloat16_loads_as_float32_and_mistakes_are_named(tmp_path):
    model = Toy().bfloat16()
    with attach(model, None, tmp_path, {"params": {"tensors": True}}) as probe:
        probe.step()
    run = distprobe.open_run(tmp_path)
    expected = model.head.weight.detach().float()
    np.testing.assert_array_equal(run.tensor("head.weight", step=0, kind="param"), expected)
    with pytest.raises(InputError, match=r"did you mean 'head\.weight'"):
        run.tensor("head.wieght", step=0, kind="param")
    with pytest.raises(InputError, match="it has steps 0"):
        run.tensor("head.weight", step=3)


def test_the_budget_stops_tensors_and_not_rows(tmp_path):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    keys = {"include": "layers.0.up.weight", "tensors_budget": "1kB"}
    with (
        pytest.warns(DistprobeWarning, match="tensors_budget, 1,000 bytes a rank, is spent"),
        attach(model, optimizer, tmp_path, {"grads": {"tensors": True}}, **keys),
    ):
        train(model, optimizer, 5)
    assert len(list(tmp_path.glob("tensors/**/*.safetensors"))) == 1000 // (20 * 6 * 4)
    assert len(shards(tmp_path)) == 5
