"""What the reference probe reads, what it leaves alone, and what it says that it skipped."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import distprobe
from tests.probe.jobs import bits, shards
from tests.reference.jobs import (
    Block,
    Lambda,
    RegisteredRms,
    Rms,
    attach,
    check,
    check_one,
    draw,
    loss_of,
    outcome,
    stack,
)

pytestmark = pytest.mark.filterwarnings("ignore::distprobe.DistprobeWarning")
ROWS = draw(4, 8, 32)


class Busy(nn.Module):
    """Fan-out, a tied and twice-called layer, dropout, running statistics and Python state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        random.seed(0)
        self.first, self.tied = nn.Linear(32, 32), nn.Linear(32, 32)
        self.tied.weight = self.first.weight
        self.block = Block(nn.BatchNorm1d(8))
        self.drop, self.relu = nn.Dropout(0.3), nn.ReLU(inplace=True)
        self.jitter = Lambda(lambda m, x: x * random.random())
        self.counter = Lambda(lambda m, x: m.seen.append(1) or x * m.n.add_(1), seen=[])
        self.counter.register_buffer("n", torch.zeros(()))

    def forward(self, x):
        x = self.block(self.relu(self.first(x)))
        return self.counter(self.jitter(self.tied(self.drop(x)) + self.first(x) * x))


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_training_state_and_hooks_are_as_without_the_probe(tmp_path, autocast):
    def train(probed):
        model, calls = Busy(), []
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        model.first.register_forward_hook(lambda *_: calls.append("forward"))
        model.first.weight.register_hook(lambda _: calls.append("gradient"))
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))
        probe = attach(model, optimizer, tmp_path) if probed else None
        with nn.modules.module.register_module_forward_hook(lambda *_: calls.append("any")):
            for step in range(2):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    output = model(draw(4, 8, 32, seed=step))
                loss_of(output).backward()
                optimizer.step()
                optimizer.zero_grad()
        if probe:
            probe.close()
        buffers = [buffer.tolist() for buffer in model.buffers()]
        generators = torch.get_rng_state().tolist(), random.random()
        return bits(model), buffers, calls, model.counter.seen, generators

    assert train(probed=True) == train(probed=False)
    found = outcome(tmp_path)
    assert found.wrong == set()
    assert found.skipped == dict.fromkeys(("drop", "jitter"), "it draws random numbers")
    assert found.checked >= {
        *(
            (name, f"grad.{of}")
            for name in ("first", "tied", "block.norm")
            for of in ("input", "weight")
        ),
        *(("counter", "output"), ("relu", "output"), ("first.weight", "exp_avg (hooked)")),
    }


def test_rows_hold_this_calls_own_gradients_as_numpy_computes_them(tmp_path):
    layer, x = nn.Linear(32, 32, bias=False), ROWS[0].clone().requires_grad_()
    model = Lambda(lambda m, x: x + m.layer(x) + m.layer.weight.sum(), layer=layer)
    check(tmp_path, model, x)
    a, w, g = (t.detach().double().numpy() for t in (x, layer.weight, draw(8, 32, seed=7)))
    expected = {"output": a @ w.T, "grad.input": g @ w, "grad.weight": g.T @ a}
    rows = {row["slot"]: row for row in shards(tmp_path, kind="reference")}
    assert rows.keys() == expected.keys()
    for slot, values in expected.items():
        assert (rows[slot]["min"], rows[slot]["max"]) == pytest.approx(
            (values.min(), values.max()), 1e-12
        )
    (error,) = shards(tmp_path, kind="reference_error", slot="output")
    actual = layer(x).detach().double().numpy()
    assert error["abs_max"] == pytest.approx(np.abs(actual - a @ w.T).max(), 1e-6)


def test_the_selection_holds_and_idle_steps_have_no_hook(tmp_path):
    model = stack(Rms(32), Rms(32))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    hooked = []
    with attach(model, optimizer, tmp_path, steps="1", include="2", exclude="2.up"):
        for _ in range(3):
            loss_of(model(ROWS)).backward()
            optimizer.step()
            hooked.append(any(m._forward_hooks for m in model[2].modules()))
    assert hooked == [True, False, False]
    found = outcome(tmp_path)
    assert {row["step"] for row in found.errors} == {1}
    names = {name.removesuffix(".weight").removesuffix(".bias") for name, _ in found.checked}
    assert names == {"2", "2.norm", "2.gate", "2.down"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_wrong_backward_is_found_under_checkpointing(tmp_path, reentrant):
    def forward(m, x):
        return checkpoint(m.block, m.stem(x), use_reentrant=reentrant)

    torch.manual_seed(0)
    model = Lambda(forward, stem=nn.Linear(32, 32), block=Block(Rms(32, drops_term=True)))
    twin = copy.deepcopy(model)
    found = check_one(tmp_path, model, ROWS)
    assert found.wrong == {("it.block.norm", "grad.input")}
    assert {row["call"] for row in found.errors} == {0}
    loss_of(twin(ROWS)).backward()
    assert all(
        torch.equal(a.grad, b.grad)
        for a, b in zip(model.parameters(), twin.parameters(), strict=True)
    )


@pytest.mark.parametrize("fused", [False, True])
def test_the_loss_scale_is_divided_out_and_an_overflow_is_no_fault(tmp_path, fused):
    model = stack(nn.LayerNorm(32))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**15, backoff_factor=2.0**-10)
    with attach(model, optimizer, tmp_path):
        for _ in range(2):
            with torch.autocast("cpu", torch.float16):
                output = model(ROWS)
            scaler.scale(loss_of(output)).backward()
            scaler.step(optimizer)
            scaler.update()
            largest = model[0].bias.grad.abs().max().item()
            optimizer.zero_grad()
    found = outcome(tmp_path)
    assert found.wrong == set()
    assert {row["step"] for row in found.errors if row["slot"] == "param"} == {1}
    (row,) = shards(tmp_path, kind="reference", name="0", slot="grad.bias", step=1)
    assert (row["abs_max"], row["loss_scale"]) == (pytest.approx(largest, 1e-2), 32)


def test_an_output_that_also_feeds_another_is_counted_once(tmp_path):
    def add_and_norm(m, x, residual):
        total = x + residual
        return F.layer_norm(total, (32,)), total

    found = check_one(tmp_path, Lambda(add_and_norm), ROWS, ROWS.flip(0))
    assert (found.wrong, found.skipped) == (set(), {})
    assert {slot for _, slot in found.checked} == {"output.0", "output.1", "grad.0", "grad.1"}


def test_a_gradient_from_a_stored_tensor_skips_the_backward(tmp_path):
    def forward(m, x):
        m.kept = x.tanh()
        return m.kept * 2

    module = Lambda(forward)
    found = check_one(tmp_path, module, ROWS, loss=lambda y: loss_of(y) + module.kept.sum())
    assert (found.checked, found.wrong) == ({("it", "output")}, set())
    assert "other than through its outputs" in found.skipped["it (backward)"]


def test_a_gradient_penalty_and_a_retained_graph_raise_nothing(tmp_path):
    model, x = stack(nn.LayerNorm(32)), ROWS.clone().requires_grad_()

    def loss(output):
        (slope,) = torch.autograd.grad(loss_of(output), x, create_graph=True)
        loss_of(output).backward(retain_graph=True)
        return slope.square().sum() + loss_of(output)

    found = check(tmp_path, model, x, loss=loss)
    assert found.wrong == set()
    assert ("1.up", "grad.weight") in found.checked


class Surrogate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


@pytest.mark.parametrize("function", [torch.round, torch.clone, lambda x: (x > 0).to(x.dtype) * 2])
def test_a_backward_that_is_meant_to_differ_is_trusted_and_said_to_be(tmp_path, function):
    found = check_one(tmp_path, Lambda(lambda m, x: Surrogate.apply(x, function)), ROWS)
    assert found.wrong == set()
    assert "Surrogate cannot be derived from its forward" in found.skipped["it (backward)"]


def test_a_backward_that_forgets_a_parameter_is_wrong(tmp_path):
    class Forgets(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, bias: x + bias)
        backward = staticmethod(lambda ctx, gradient: (gradient, None))

    module = Lambda(lambda m, x: Forgets.apply(x, m.bias), bias=nn.Parameter(torch.ones(32)))
    assert check_one(tmp_path, module, ROWS).wrong == {("it", "grad.bias")}


def test_a_registered_reference_gets_float64_copies_and_a_wrong_child_is_named_alone(tmp_path):
    class Fused(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = RegisteredRms(32, drops_term=True)

        def forward(self, x, *, factor):
            return self.norm(x) * factor

    seen = []

    def plain(module, x, *, factor):
        seen.append((module is fused, module.norm.weight.dtype, x.dtype, factor))
        return distprobe.reference.rms_norm(x, 32, module.norm.weight, 1e-6) * factor

    distprobe.register_reference(Fused, plain)
    fused = Fused()
    model = Lambda(lambda m, x: m.fused(x, factor=3), fused=fused)
    found = check(tmp_path, model, ROWS.clone().requires_grad_())
    assert set(seen) == {(False, torch.float64, torch.float64, 3)}
    assert found.wrong == {("fused", "grad.input"), ("fused.norm", "grad.input")}
    assert [finding.name for finding in found.findings()] == ["fused.norm"]


def test_a_hook_that_changes_an_output_is_a_warning_of_its_own(tmp_path):
    model = stack(nn.LayerNorm(32))
    model[1].up.register_forward_hook(lambda module, args, output: output + 1)
    model[1].gate.register_forward_hook(lambda m, args, output: output + torch.rand_like(output))
    model[1].down.register_forward_pre_hook(lambda module, args: args[0] * 2)
    found = check(tmp_path, model, ROWS)
    assert found.wrong == {("1.up", "output (hooked)")}
    assert [(finding.name, finding.severity) for finding in found.findings()] == [
        ("1.up", "warning")
    ]


@torch.library.custom_op("distprobe_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


def test_what_cannot_be_rerun_is_skipped_with_its_reason_and_left_alone(tmp_path):
    total, inner, own = torch.zeros(()), nn.Linear(32, 32), torch.Generator().manual_seed(0)
    calls = []
    inner.register_forward_pre_hook(lambda *_: calls.append(1))
    cases = {
        "outside": (lambda m, x: x * total.add_(1), "neither its own nor an argument"),
        "kernel": (lambda m, x: twice(x.detach()), "kernel from outside torch"),
        "pointer": (lambda m, x: x + (x.data_ptr() > 0), "kernel from outside torch"),
        "generator": (lambda m, x: x + torch.rand((), generator=own), "random numbers"),
        "numpy": (lambda m, x: x + np.random.rand(), "random numbers"),
        "closure": (lambda m, x: inner(x) * 2, "closure"),
        "picky": (lambda m, x: x * {torch.float32: 2}[x.dtype], "raised KeyError"),
    }
    modules = {name: Lambda(function) for name, (function, _) in cases.items()}
    modules["closure"].inner = inner
    model = Lambda(lambda m, x: tuple(child(x) for child in m.children()), **modules)
    with pytest.warns(distprobe.DistprobeWarning) as caught, attach(model, None, tmp_path) as probe:
        model(ROWS)
        probe.step()
    skipped = outcome(tmp_path).skipped
    assert skipped.keys() == cases.keys()
    assert all(reason in skipped[name] for name, (_, reason) in cases.items()), skipped
    assert any("skips kernel, pointer: it calls a kernel" in str(w.message) for w in caught)
    assert (total.item(), calls) == (1, [1])
    assert torch.finfo(torch.float64).eps == 2.0**-52


def test_an_exception_in_a_module_reaches_the_job_and_the_probe_goes_on(tmp_path):
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 32), nn.Tanh()))
    with attach(model, None, tmp_path) as probe:
        with torch.inference_mode():
            with pytest.raises(RuntimeError, match="shapes"):
                model(ROWS[..., :5])
            model(ROWS)
        probe.step()
    found = outcome(tmp_path)
    assert (found.checked, found.skipped) == ({("0.0", "output"), ("0.1", "output")}, {})


def test_compiled_modules_are_skipped_and_those_around_them_are_checked(tmp_path):
    model = stack(Rms(32), Rms(32, drops_term=True))
    model[2].up = Lambda(lambda m, x: x * 2)
    model[1] = torch.compile(model[1], backend="eager", fullgraph=True)
    model[2].up.compile(backend="eager", fullgraph=True)
    found = check(tmp_path, model, ROWS)
    torch.compiler.reset()
    assert found.wrong == {("2.norm", "grad.input")}
    names = ("1", "1.norm", "1.gate", "1.up", "1.down", "2.up")
    assert found.skipped == dict.fromkeys(names, "it is compiled")


OPTIMIZERS = {
    "AdamW": {},
    "AdamW fused": {"fused": True},
    "AdamW amsgrad": {"amsgrad": True, "maximize": True},
    "Adam": {"weight_decay": 0.1, "foreach": True},
    "SGD": {"momentum": 0.9, "nesterov": True, "foreach": True},
    "RMSprop": {"centered": True},
    "Adafactor": {},
    "NAdam": {},
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_steps_of_torchs_optimizers_are_right(tmp_path, dtype):
    model = nn.ParameterDict({name: nn.Parameter(draw(16, 16).to(dtype)) for name in OPTIMIZERS})
    optimizers = [
        getattr(torch.optim, name.split()[0])([model[name]], lr=0.01, **keys)
        for name, keys in OPTIMIZERS.items()
    ]
    with attach(model, optimizers, tmp_path):
        for step in range(3):
            for parameter, optimizer in zip(map(model.get, OPTIMIZERS), optimizers, strict=True):
                parameter.grad = draw(16, 16, seed=step + 1).to(dtype)
                optimizer.step()
    found = outcome(tmp_path)
    assert (found.wrong, found.skipped) == (set(), {})
    assert found.checked >= {*((name, "param") for name in OPTIMIZERS), ("SGD", "momentum_buffer")}


def test_an_adamw_that_forgets_its_weight_decay_is_one_finding(tmp_path):
    class Forgetful(torch.optim.AdamW):
        def step(self):
            (group,) = self.param_groups
            decay, group["weight_decay"] = group["weight_decay"], 0
            super().step()
            group["weight_decay"] = decay

    model = stack(Rms(32))
    found = check(tmp_path, model, ROWS, optimizer=Forgetful(model.parameters()))
    assert found.wrong == {(name, "param") for name, _ in model.named_parameters()}
    (finding,) = found.findings()
    assert "the optimizer step of 0.weight (Forgetful)" in finding.message


def test_an_unknown_optimizer_is_skipped(tmp_path):
    class Mine(torch.optim.Optimizer):
        def step(self):
            pass

    model = nn.Linear(32, 2)
    found = check(tmp_path, model, ROWS, optimizer=Mine(model.parameters(), {}))
    assert found.skipped == {"Mine": "its step has no float64 reference"}
    assert ("model", "grad.weight") in found.checked
