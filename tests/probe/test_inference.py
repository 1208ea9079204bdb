"""A script that builds no optimizer has a step for each forward pass, and can be compared."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import distprobe
from distprobe import DistprobeWarning
from distprobe.format.attempts import read_attempts
from distprobe.format.folder import open_folder
from distprobe.probe.discovery import inference
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards, train


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_each_forward_pass_is_a_step_with_the_rows_of_its_tensors(tmp_path, mode, recwarn):
    with attach(None, None, tmp_path, "health", steps="0,2"), mode():
        model = Toy().eval()
        outputs = [model(batch(step)) for step in range(3)]
    model = Toy()
    assert torch.equal(outputs[2], model(batch(2)))
    assert {(row["step"], row["kind"]) for row in shards(tmp_path)} == {
        (step, kind) for step in (0, 2) for kind in ("param", "input", "activation")
    }
    for step in (0, 2):
        hidden = model.layers[0](model.stem(batch(step)))
        assert_describes(*shards(tmp_path, step=step, name="layers.0"), hidden)
        assert_describes(*shards(tmp_path, step=step, kind="input"), batch(step))
    assert [str(w.message) for w in recwarn if w.category is DistprobeWarning] == []
    assert distprobe.open_run(tmp_path).diagnose().ok


def test_a_compiled_model_has_the_same_steps(tmp_path):
    torch.compiler.reset()
    with attach(None, None, tmp_path, "activations"), torch.no_grad():
        model = torch.compile(Toy(), backend="aot_eager", fullgraph=True)
        for step in range(3):
            model(batch(step))
    assert [row["step"] for row in shards(tmp_path, name="layers.1")] == [0, 1, 2]


def test_evaluating_before_the_optimizer_is_built_leaves_no_trace(tmp_path, recwarn):
    with attach(None, None, tmp_path, "activations", include="head"):
        with torch.no_grad():
            nn.Linear(5, 1)(batch(9))
            (model := Toy())(batch(9))
        assert read_attempts(open_folder(tmp_path)) == []
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    assert [(row["step"], row["name"]) for row in shards(tmp_path)] == [(0, "head"), (1, "head")]
    assert [str(w.message) for w in recwarn if w.category is DistprobeWarning] == []


def test_an_evaluation_after_a_training_job_hides_none_of_its_steps(tmp_path):
    model = Toy()
    with attach(None, None, tmp_path, "activations"):
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    trained = shards(tmp_path)
    with (
        pytest.warns(DistprobeWarning, match="holds a training job already"),
        attach(None, None, tmp_path, "activations"),
    ):
        model.eval()(batch(0))
    assert shards(tmp_path) == trained


def test_the_rows_that_wait_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(inference, "MAX_ROWS", 4)
    with (
        pytest.warns(DistprobeWarning, match="captured up to step 1"),
        attach(None, None, tmp_path, "activations"),
    ):
        model = Toy().eval()
        for step in range(5):
            model(batch(step))
        assert not model._forward_hooks and not nn.modules.module._global_forward_pre_hooks
    assert [row["step"] for row in shards(tmp_path)] == [0, 0, 1, 1]


PORT = """
import sys, torch
from torch import nn

class Transposed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.weight, self.bias = nn.Parameter(linear.weight.detach().T.contiguous()), linear.bias

    def forward(self, x):
        return x @ self.weight + self.bias

torch.manual_seed(0)
layers = [nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 4)]
if sys.argv[1] != "original":
    layers[::2] = map(Transposed, layers[::2])
if sys.argv[1] == "wrong":
    layers[3] = nn.SiLU()
model = nn.Sequential(*layers).eval()
for _ in range(2):
    model(torch.randn(4, 8))
"""


def test_compare_finds_the_module_that_a_port_got_wrong(tmp_path):
    for name in ("original", "right", "wrong"):
        keys = ["+probe=health", f"run_dir={tmp_path / name}", "merge=false"]
        command = ["-m", "distprobe", "run", *keys, "--", sys.executable, "-c", PORT, name]
        subprocess.run([sys.executable, *command], check=True, cwd=tmp_path)
    original = distprobe.open_run(tmp_path / "original")
    assert original.compare(tmp_path / "right").verdict == "close"
    first = original.compare(tmp_path / "wrong").first
    assert (first.step, first.kind, first.name) == (0, "activation", "3")
