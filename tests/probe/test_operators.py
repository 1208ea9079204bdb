"""The operators probe names the line that makes a NaN or a difference, and changes no bit."""

import inspect
import json
import shlex

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import distprobe
from distprobe.format.selection import parse_selections


def logarithm(x, bad):
    return torch.log(x.abs() + 1 - 2 * bad)


def root(x, bad):
    return torch.sqrt(x.abs() * (1 - bad) + 1 - bad)


def overflow(x, bad):
    large = torch.exp(x + 1000 * bad)
    return large / large.sum(-1, keepdim=True)


class Block(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.after = function, nn.Linear(8, 8)

    def forward(self, x, bad):
        # Neither the mask's -inf nor this hidden NaN does any harm.
        hidden = torch.arange(8) > 5
        x = x + x.masked_fill(hidden, -torch.inf).softmax(-1) + (x.detach() * 0 / 0).nan_to_num()
        return self.after(F.dropout(self.function(x, bad), 0.1))


class Model(nn.Module):
    def __init__(self, function, checkpointed=False):
        super().__init__()
        self.stem, self.block = nn.Linear(8, 8), Block(function)
        self.checkpointed = checkpointed

    def forward(self, x, bad):
        if self.checkpointed:
            return checkpoint(self.block, self.stem(x), bad, use_reentrant=False)
        return self.block(self.stem(x), bad)


def train(model, folder, probes, bad_step=None, wrap=lambda model: model, **keys):
    optimizer, called = torch.optim.AdamW(model.parameters()), wrap(model)
    probe = folder and distprobe.attach(
        model, optimizer, probes, run_dir=folder, on_error="raise", **keys
    )
    for step in range(3):
        optimizer.zero_grad()
        called(torch.randn(2, 4, 8), int(step == bad_step)).square().mean().backward()
        optimizer.step()
    assert not torch._C._len_torch_dispatch_stack()
    if probe:
        probe.close()
        return distprobe.open_run(folder)


def built(*args):
    torch.manual_seed(0)
    return Model(*args)


def line_of(function):
    return f"test_operators.py:{inspect.getsourcelines(function)[1] + 1}"


@pytest.mark.parametrize(
    ("function", "checkpointed", "what"),
    [
        (logarithm, False, "NaN from torch.log"),
        (overflow, False, "Inf from torch.exp"),
        (root, True, "NaN from the backward of torch.sqrt"),
    ],
)
def test_the_operator_that_makes_a_nan_is_named_with_its_line(
    function, checkpointed, what, tmp_path
):
    run = train(built(function, checkpointed), tmp_path, ["health", "operators"], 1, steps=1)
    first = run.diagnose().findings[0]
    assert first.message == f"first {what} at {line_of(function)} in block on rank 0"
    assert (first.step, first.name, first.capture) == (1, "block", "")
    assert run.sql(first.query)


def test_a_nan_comes_with_the_command_that_captures_its_operator(tmp_path):
    command = ["python", "my train.py"]
    run = train(built(logarithm), tmp_path, "activations", 1, config={"command": command})
    words = shlex.split(run.diagnose().findings[0].capture)
    keys = ["+probe=[health,operators]", "steps=1", "probe.operators.ranks=0"]
    assert words == ["distprobe", "run", *keys, "--", *command]


def test_compare_names_the_operator_that_only_one_run_has(tmp_path):
    def tanh(x, bad):
        return torch.tanh(x)

    def sigmoid(x, bad):
        return torch.sigmoid(x)

    a, same, b = (
        train(built(function), tmp_path / str(n), "operators")
        for n, function in enumerate((tanh, tanh, sigmoid))
    )
    assert a.compare(same).first_operator is None
    assert a.compare(b).first_operator.message.startswith(
        f"only A runs torch.tanh at {line_of(tanh)} in block, "
        f"and only B runs torch.sigmoid at {line_of(sigmoid)} in block"
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_training_keeps_every_bit(compiled, tmp_path):
    graphs = []

    def wrap(model):
        def backend(graph, inputs):
            graphs.append(graph)
            return graph

        torch.compiler.reset()
        return torch.compile(model, backend=backend, fullgraph=True) if compiled else model

    train(plain := built(logarithm, not compiled), None, None, wrap=wrap)
    run = train(
        probed := built(logarithm, not compiled), tmp_path, "operators", wrap=wrap, steps="0-1"
    )
    torch.testing.assert_close(probed.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(graphs) == 2 * compiled
    rows = run.sql("SELECT detail FROM shards WHERE step = 1 AND slot LIKE 'log.%'").to_pylist()
    assert [json.loads(row["detail"])["operator"] for row in rows] == ["torch.log"]


def test_with_no_steps_it_takes_the_first_of_an_attempt():
    (selection,) = parse_selections("operators", {})
    assert [step for step in range(5, 9) if selection.takes_step(step, 5)] == [5]
