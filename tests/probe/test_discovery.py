"""`attach()` with no model finds models and optimizers as a script uses them."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from distprobe import ConfigError, DistprobeWarning
from tests.probe.jobs import Toy, attach, batch, bits, shards, train
from tests.ranks import run_ranks


def rows(run_dir):
    columns = ("step", "rank", "kind", "name", "slot", "call", "layout", "fingerprint")
    return [[row[column] for column in columns] for row in shards(run_dir)]


def test_rows_equal_those_of_an_attached_job_from_the_first_call_on(tmp_path):
    for found in (True, False):
        model = Toy()
        with attach(None if found else model, None, tmp_path / str(found)):
            model(batch(9)) if found else None
            average = copy.deepcopy(model)
            optimizer = torch.optim.Adam(model.parameters())
            for step in range(3):
                nn.MSELoss()(model(x=batch(step)), torch.zeros(4, 8, 1)).backward()
                optimizer.step()
            del average
    assert rows(tmp_path / "True") == rows(tmp_path / "False")


def test_a_broken_module_that_the_script_never_calls_does_no_harm(tmp_path):
    class Broken(nn.Linear):
        def parameters(self, recurse=True):
            raise RuntimeError("not loaded yet")

    with attach(None, None, tmp_path, "grads"):
        broken, model = Broken(1, 1), Toy()
        train(model, torch.optim.Adam(model.parameters()))
    assert broken.training and len(shards(tmp_path)) == 2 * 16


def test_a_model_that_comes_after_a_reference_check_is_not_confused_with_its_copies(tmp_path):
    gc.disable()
    try:
        with attach(None, None, tmp_path, ["reference", "params"]):
            for model in (Toy(depth=1), Critic(depth=1)):
                train(model, torch.optim.Adam(model.parameters()), 1)
    finally:
        gc.enable()
    assert shards(tmp_path, kind="param", step=1, name="Critic.head.bias")


def test_the_watch_on_every_module_ends_with_the_first_step(tmp_path):
    with attach(None, None, tmp_path):
        model = Toy()
        train(model, torch.optim.Adam(model.parameters()))
        assert not nn.modules.module._global_forward_pre_hooks


class WithLoss(Toy):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def forward(self, x):
        output = super().forward(x)
        self.loss = output.square().mean()
        return self.shape(self.loss, output)


@pytest.mark.parametrize(
    "shape", [lambda loss, _: loss, lambda loss, y: (y, loss), lambda loss, y: {"loss": loss}]
)
def test_a_loss_that_the_model_returns_is_logged_on_captured_steps(tmp_path, shape):
    with attach(None, None, tmp_path, "grads", steps=1):
        model = WithLoss(shape)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(2):
            model(batch(step))
            model.loss.backward()
            optimizer.step()
    (row,) = shards(tmp_path, kind="logged")
    assert (row["step"], row["name"], row["mean"]) == (1, "loss", model.loss.item())


class Critic(Toy):
    pass


def test_several_trained_models_are_named_by_their_class(tmp_path):
    with attach(None, None, tmp_path, "grads", include="*.head.bias"):
        models = [Toy(), Critic(), Toy()]
        optimizers = [torch.optim.Adam(model.parameters()) for model in models]
        for _ in range(2):
            for model, optimizer in zip(models, optimizers, strict=True):
                train(model, optimizer, 1)
    names = [f"{key}.head.bias" for key in ("Toy", "Critic", "Toy_2")]
    assert [(r["step"], r["name"]) for r in shards(tmp_path)] == [
        (s, n) for s in (0, 1) for n in names
    ]


def test_a_teacher_that_runs_first_leaves_the_student_its_plain_names(tmp_path):
    with attach(None, None, tmp_path, "activations", include=["head", "Critic.head"]):
        teacher, student = Critic().requires_grad_(False), Toy()
        optimizer = torch.optim.Adam(student.parameters())
        with torch.no_grad():
            target = teacher(batch(0))
        (student(batch(0)) - target).sum().backward()
        optimizer.step()
    assert [row["name"] for row in shards(tmp_path)] == ["Critic.head", "head"]


def test_a_model_whose_own_forward_is_never_called_is_still_one_model(tmp_path):
    with attach(None, None, tmp_path, ["params", "activations"]):
        parts = nn.ModuleDict({"encoder": nn.Linear(5, 3), "decoder": nn.Linear(3, 1)})
        optimizer = torch.optim.Adam(parts.parameters())
        train(lambda x: parts["decoder"](parts["encoder"](x)), optimizer)
    names = [row["name"] for row in shards(tmp_path, step=0)]
    assert names == [*dict(parts.named_parameters()), "encoder", "decoder"]


def test_a_misspelt_pattern_stops_the_script_before_its_first_step(tmp_path):
    with (
        pytest.raises(ConfigError, match="did you mean"),
        attach(None, None, tmp_path, include="layer.0"),
    ):
        model = Toy()
        train(model, torch.optim.Adam(model.parameters()))
    assert bits(model) == bits(Toy())


def test_a_script_with_nothing_to_hook_is_told_why(tmp_path):
    with (
        pytest.warns(DistprobeWarning, match="built no torch optimizer.*probe.step"),
        attach(None, None, tmp_path),
    ):
        model = Toy()
        model.eval()(batch(0))
        model.train()(batch(1)).sum().backward()
    assert not list(tmp_path.rglob("*.parquet"))


@pytest.mark.parametrize("style", ["module", "function"])
def test_a_compiled_model_is_found_with_no_extra_graph(tmp_path, style):
    def job():
        torch.compiler.reset()
        counter, raw = CompileCounterWithBackend("aot_eager"), Toy()
        optimizer = torch.optim.Adam(raw.parameters())
        target = raw if style == "module" else lambda x: raw(x) * 1
        train(torch.compile(target, backend=counter, fullgraph=True), optimizer, 3)
        return bits(raw), counter.frame_count

    with attach(None, None, tmp_path):
        probed = job()
    assert probed == job()
    assert [row["step"] for row in shards(tmp_path, kind="activation")] == [0, 0, 1, 1, 2, 2]


def distributed_jobs(root):
    for layout in ("ddp", "fsdp"):
        for found in (True, False):
            probe = found and attach(None, None, root / f"{layout}-{found}")
            model = Toy()
            if layout == "fsdp":
                for module in (*model.layers, model):
                    fully_shard(module)
            else:
                model = DistributedDataParallel(model)
            optimizer = torch.optim.Adam(model.parameters())
            with probe or attach(model, optimizer, root / f"{layout}-{found}"):
                train(model, optimizer, rank=dist.get_rank())


def test_wrappers_are_found_with_their_layout(tmp_path):
    run_ranks(distributed_jobs, 2, tmp_path)
    for layout in ("ddp", "fsdp"):
        assert rows(tmp_path / f"{layout}-True") == rows(tmp_path / f"{layout}-False")


@pytest.mark.parametrize("how", ["plain", "scaled", "mode", "compiled"])
def test_log_backward_logs_each_loss_once_and_changes_nothing(tmp_path, how):
    def job():
        model, losses = Toy(), []
        optimizer = torch.optim.Adam(model.parameters())
        scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled=how == "scaled")

        def learn(x):
            loss = model(x).square().mean()
            scaler.scale(loss).backward()
            return loss

        learn = torch.compile(learn, backend="eager") if how == "compiled" else learn
        for step in range(3):
            with torch.device("cpu") if how == "mode" else nullcontext():
                losses.append(learn(batch(step)).item())
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
        return losses, bits(model)

    original = torch.Tensor.backward
    torch.compiler.reset()
    with attach(None, None, tmp_path, "grads", steps="0,2", log_backward=True):
        losses, weights = job()
    assert torch.Tensor.backward is original
    assert (losses, weights) == job()
    logged = [(row["step"], row["name"], row["mean"]) for row in shards(tmp_path, kind="logged")]
    assert logged == [(0, "loss", losses[0]), (2, "loss", losses[2])]
