"""One function patches and unpatches, whatever the order in which probes close."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from distprobe.probe.patching import patch, patch_on_import, patched_names
from tests.probe.jobs import Toy, attach, shards, train


class Base:
    def name(self, end=""):
        return f"base{end}"

    @classmethod
    def kind(cls):
        return cls.__name__


class Derived(Base):
    pass


def tagging(tag):
    return lambda original, *args, **kwargs: f"{tag}({original(*args, **kwargs)})"


@pytest.mark.parametrize("first_undone", [0, 1])
def test_patches_stack_and_come_off_in_any_order(first_undone):
    original = Base.name
    undos = [patch(Base, "name", tagging(tag)) for tag in "ab"]
    assert Derived().name(end="!") == "b(a(base!))"
    undos.pop(first_undone)()
    assert Base().name() == f"{'ba'[first_undone]}(base)"
    undos.pop()()
    assert Base.name is original


def test_an_inherited_classmethod_is_patched_on_the_subclass_alone():
    undo = patch(Derived, "kind", tagging("a"))
    assert (Derived.kind(), Base.kind()) == ("a(Derived)", "Base")
    undo()
    assert "kind" not in vars(Derived)


def test_a_patch_that_the_job_puts_over_ours_survives_our_undo():
    class Owner(Base):
        pass

    undo = patch(Owner, "name", tagging("ours"))
    below = Owner.name
    Owner.name = lambda self: f"theirs({below(self)})"
    undo()
    assert Owner().name() == "theirs(base)"


def test_a_module_is_patched_when_the_job_imports_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("late_trainer", "later_trainer"):
        (tmp_path / f"{name}.py").write_text("class Trainer:\n    def old(self): return 'step'\n")
    missing = []
    undo = patch_on_import("late_trainer:Trainer.new|old", tagging("a"), missing.append)
    patch_on_import("late_trainer:Trainer.gone", tagging("a"), missing.append)
    patch_on_import("later_trainer:Trainer.old", tagging("a"), missing.append)()
    assert "late_trainer" not in sys.modules
    trainer = importlib.import_module("late_trainer").Trainer()
    assert (trainer.old(), missing) == ("a(step)", ["late_trainer:Trainer.gone"])
    undo()
    assert trainer.old() == importlib.import_module("later_trainer").Trainer().old() == "step"


COMPILING = """
import sys, torch, distprobe
from torch import nn

def job():
    from torch._dynamo.testing import CompileCounter

    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.factor = 2

        def forward(self, x):
            return x * self.factor

    torch.compiler.reset()
    torch.manual_seed(0)
    model, counter = nn.Linear(2, 1), CompileCounter()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")

    def loss(x):
        return nn.MSELoss()(Scale()(model(x)), x[:1])

    def step(x):
        model.zero_grad()
        scaler.scale(whole(x)).backward()

    whole = torch.compile(loss, backend=counter, fullgraph=True)
    for _ in range(3):
        torch.compile(step, backend=counter)(torch.ones(2))
        scaler.step(optimizer), scaler.update()
    return model.weight.tolist(), counter.frame_count

expected = job() if sys.argv[1] == "compiler first" else None
assert ("torch._dynamo" in sys.modules) == (expected is not None)
with distprobe.attach(probes="grads", run_dir=sys.argv[2], merge=False, on_error="raise"):
    probed = job()
assert probed == (expected or job()), probed
"""


@pytest.mark.parametrize("order", ["compiler first", "probe first"])
def test_compiled_code_that_calls_patched_functions_gains_no_graph(tmp_path, order):
    """torch.compile's import wraps and remembers `Module.__init__`, so the order matters."""
    subprocess.run([sys.executable, "-c", COMPILING, order, tmp_path], check=True)
    assert [row["step"] for row in shards(tmp_path, name="loss")] == [0, 1, 2]


def test_the_manual_lists_all_that_is_patched_and_closing_undoes_it(tmp_path):
    for module in ("transformers.trainer", "lightning.pytorch", "torch.distributed.pipelining"):
        importlib.import_module(module)
    before = set(patched_names())
    with attach(None, None, tmp_path, "grads"):
        model = Toy()
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
        patched = {name.rpartition(".")[2] for name in patched_names()}
    assert set(patched_names()) == before
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    section = manual.partition("## What is patched")[2].partition("\n## ")[0]
    listed = {name.rpartition(".")[2] for name in re.findall(r"`([\w.]+)`", section)}
    assert len(patched) > 10 and patched - listed == set()
