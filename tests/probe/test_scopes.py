"""`Probe.scope`."""

import numpy as np
import pytest
import torch

import distprobe
from distprobe import ConfigError, DistprobeWarning
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards
from tests.probe.test_attach import hooks_in


def test_nested_scopes_record_inputs_outputs_and_gradients_after_the_block(tmp_path):
    model, twin = Toy(), Toy()
    block = twin.layers[0]
    x = twin.stem(batch(0))
    normed = block.norm(x)
    up = block.up(normed)
    y = x + block.down(torch.tanh(up))
    gradients = torch.autograd.grad(twin.head(twin.layers[1](y)).sum(), [x, y, normed, up])
    with attach(model, None, tmp_path, []) as probe:
        before = hooks_in(model)
        with probe.scope(model.layers[0], "outer"), probe.scope(model.layers[0].up, "up", True):
            loss = model(batch(0)).sum()
        assert hooks_in(model) == before
        loss.backward()
        model(batch(1)).sum().backward()
        probe.step()
    expected = {
        ("outer", "input"): x,
        ("outer", "activation"): y,
        ("outer", "input_grad"): gradients[0],
        ("outer", "activation_grad"): gradients[1],
        ("up", "input"): normed,
        ("up", "activation"): up,
        ("up", "input_grad"): gradients[2],
        ("up", "activation_grad"): gradients[3],
    }
    assert len(shards(tmp_path)) == len(expected)
    run = distprobe.open_run(tmp_path)
    for (name, kind), tensor in expected.items():
        assert_describes(*shards(tmp_path, name=name, kind=kind), tensor)
        if name == "up":
            np.testing.assert_array_equal(run.tensor(name, step=0, kind=kind), tensor.detach())


def test_a_scope_follows_the_steps_and_is_never_counted_as_a_probes_row(tmp_path):
    model = Toy()
    with attach(model, None, tmp_path, "activations", steps=1) as probe, torch.no_grad():
        for step in range(3):
            with probe.scope(model.layers[0], "layers.0"):
                model(batch(step))
            probe.step()
    found = [(row["step"], row["name"]) for row in shards(tmp_path, kind="activation")]
    assert found == [(1, "layers.0"), (1, "layers.0@scope"), (1, "layers.1")]


def test_an_exception_leaves_no_hook_and_an_unused_scope_is_warned_of(tmp_path):
    model = Toy()
    with attach(model, None, tmp_path, []) as probe:
        before = hooks_in(model)
        with pytest.raises(KeyError), probe.scope(model.head, "head"):
            raise KeyError
        with pytest.warns(DistprobeWarning, match="never called"), probe.scope(model.head, "x"):
            pass
        assert hooks_in(model) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(("head", "x"), "not a str"), ((Toy(), ""), "a name"), ((Toy(), "x", "yes"), "True or False")],
)
def test_a_wrong_argument_is_a_clear_error(tmp_path, arguments, message):
    with attach(Toy(), None, tmp_path) as probe, pytest.raises(ConfigError, match=message):
        probe.scope(*arguments)
