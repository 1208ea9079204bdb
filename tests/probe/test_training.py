"""What trainers do in a step: scaling, clipping, accumulation, checkpointing, odd parameters."""

from collections import namedtuple
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from distprobe import DistprobeWarning, NonFiniteError
from tests.probe.jobs import Toy, assert_describes, attach, batch, bits, shards, train

GRADIENTS = ("grad", "unclipped_grad", "local_grad", "activation_grad")


def names(run_dir, **filters):
    return [row["name"] for row in shards(run_dir, **filters)]


def fingerprints(run_dir, kinds):
    rows = [row for row in shards(run_dir) if row["kind"] in kinds]
    return {(r["step"], r["kind"], r["name"], r["call"]): r["fingerprint"] for r in rows}


def scaled_job(run_dir, fused, scaler, unscale=False, overflow_at=None):
    model = Toy()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    with attach(model, optimizer, run_dir) if run_dir else nullcontext():
        for step in range(3):
            loss = model(batch(step)).square().mean()
            scaler.scale(loss * (1e38 if step == overflow_at else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return bits(model)


@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_gradients_under_a_scaler_equal_the_unscaled_runs(tmp_path, fused, unscale):
    scaled_job(tmp_path / "plain", fused, torch.amp.GradScaler("cpu", enabled=False))
    scaled_job(tmp_path / "scaled", fused, torch.amp.GradScaler("cpu"), unscale)
    expected = fingerprints(tmp_path / "plain", GRADIENTS)
    assert len(expected) == 3 * (3 * 16 + 2)
    assert fingerprints(tmp_path / "scaled", GRADIENTS) == expected
    assert {row["loss_scale"] for row in shards(tmp_path / "scaled")} == {65536.0}
    assert {row["loss_scale"] for row in shards(tmp_path / "plain")} == {None}


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_that_the_scaler_skips_counts_and_has_rows(tmp_path, fused):
    job = partial(scaled_job, fused=fused, overflow_at=1)
    assert job(tmp_path, scaler=torch.amp.GradScaler("cpu")) == job(
        None, scaler=torch.amp.GradScaler("cpu")
    )
    rows = shards(tmp_path, kind="grad", name="head.bias")
    assert [(row["step"], row["n_nan"] + row["n_inf"], row["loss_scale"]) for row in rows] == [
        *((0, 0, 65536), (1, 1, 65536), (2, 0, 32768))
    ]
    assert {row["abs_max"] for row in shards(tmp_path, kind="update", step=1)} == {0}


def test_unclipped_norms_combine_to_what_clipping_returned(tmp_path):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path):
        for micro in range(3):
            model(batch(micro)).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    for kind, expected in (("unclipped_grad", norm.item()), ("grad", 0.01)):
        total = sum(row["l2"] ** 2 for row in shards(tmp_path, kind=kind)) ** 0.5
        assert total == pytest.approx(expected, rel=1e-5)
    for kind, name in (("activation", "layers.0"), ("local_grad", "head.bias"), ("input", "model")):
        assert [row["call"] for row in shards(tmp_path, kind=kind, name=name)] == [0, 1, 2]


def test_autocast_sets_the_compute_dtype_even_inside_forward(tmp_path):
    model = Toy()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path, "grads"):
        train(model, optimizer)
    assert {(r["dtype"], r["compute_dtype"]) for r in shards(tmp_path)} == {("float32", "bfloat16")}


CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "non_reentrant": {"use_reentrant": False},
    "selective": {
        "use_reentrant": False,
        "context_fn": partial(
            create_selective_checkpoint_contexts,
            [torch.ops.aten.addmm.default, torch.ops.aten.sum.default, torch.ops.aten.add.Tensor],
        ),
    },
}


class Checkpointed(Toy):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = layer(x) if self.options is None else checkpoint(layer, x, **self.options)
        return self.head(x)


def checkpointed_job(run_dir, options):
    model = Checkpointed(options)
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer, run_dir, include="*") if run_dir else nullcontext():
        train(model, optimizer)
    return bits(model)


@pytest.mark.parametrize("name", CHECKPOINTING)
def test_checkpointing_changes_neither_the_weights_nor_the_rows(tmp_path, name):
    options = CHECKPOINTING[name]
    assert checkpointed_job(tmp_path / "on", options) == checkpointed_job(None, options)
    checkpointed_job(tmp_path / "off", None)
    kinds = (*GRADIENTS, "activation")
    assert fingerprints(tmp_path / "on", kinds) == fingerprints(tmp_path / "off", kinds)


def test_a_weight_tied_across_reentrant_segments_has_one_gradient_row(tmp_path):
    model = Checkpointed(CHECKPOINTING["reentrant"])
    model.layers[1].up.weight = model.layers[0].up.weight
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path, include="layers.1.up.weight", probes="health"):
        model(batch(0)).sum().backward()
        optimizer.step()
    for kind in ("grad", "unclipped_grad"):
        (row,) = shards(tmp_path, kind=kind)
        assert row["name"] == "layers.0.up.weight"
        assert_describes(row, model.layers[0].up.weight.grad)
    assert len(shards(tmp_path, kind="local_grad")) == 2


def test_frozen_parameters_have_gradient_rows_once_unfrozen_and_unused_ones_are_null(tmp_path):
    model = Toy()
    model.spare = nn.Parameter(torch.ones(2, 3))
    model.stem.requires_grad_(False)
    optimizer = torch.optim.SGD(model.layers.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path):
        train(model, optimizer, 1)
        model.stem.requires_grad_(True)
        optimizer.add_param_group({"params": model.stem.parameters(), "lr": 0.5})
        train(model, optimizer, 1)
    for kind in ("grad", "local_grad", "update"):
        assert [row["step"] for row in shards(tmp_path, kind=kind, name="stem.weight")] == [1]
    lrs = {row["name"]: row["lr"] for row in shards(tmp_path, kind="grad", step=1)}
    assert (lrs["stem.bias"], lrs["layers.0.up.bias"], lrs["head.bias"]) == (0.5, 0.1, None)
    spare = shards(tmp_path, kind="grad", name="spare")[0]
    assert (spare["numel"], spare["l2"], spare["shape"]) == (None, None, [2, 3])


def test_a_sparse_gradient_counts_as_its_dense_form(tmp_path):
    model = nn.Embedding(10, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters())
    with attach(model, optimizer, tmp_path):
        model(torch.tensor([1, 1, 1, 7])).square().sum().backward()
        dense = model.weight.grad.to_dense()
        optimizer.step()
    for kind in ("grad", "unclipped_grad", "local_grad"):
        assert_describes(*shards(tmp_path, kind=kind), dense)


def test_an_output_changed_in_place_keeps_its_own_values_and_gradient(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 1))
    hidden = model[0](batch(0)).detach().requires_grad_()
    (expected,) = torch.autograd.grad(model[2](hidden.relu()).sum(), hidden)
    with attach(model, None, tmp_path, ["activations", "activation_grads"]) as probe:
        model(batch(0)).sum().backward()
        probe.step()
    assert_describes(*shards(tmp_path, kind="activation", name="0"), hidden)
    assert_describes(*shards(tmp_path, kind="activation_grad", name="0"), expected)


@dataclass
class Extras:
    scores: torch.Tensor
    note: str


class Nested(nn.Module):
    def forward(self, x, mask=None):
        pair = namedtuple("Pair", "low high")(x - 1, x + 1)
        return {"main": x * 2, "more": [None, pair, Extras(x > 0, "text")]}


def test_nested_outputs_and_arguments_get_a_slot_each(tmp_path):
    model, x = Nested(), torch.randn(3, requires_grad=True)
    with attach(model, None, tmp_path) as probe:
        model(x, mask={"keys": torch.ones(2)})["main"].sum().backward()
        probe.step()
    slots = {kind: [row["slot"] for row in shards(tmp_path, kind=kind)] for kind in (
        "input", "activation", "activation_grad"
    )}  # fmt: skip
    assert slots == {
        "input": ["x", "mask.keys"],
        "activation": ["main", "more.1.low", "more.1.high", "more.2.scores"],
        "activation_grad": ["main"],
    }


def test_a_module_that_never_fires_is_warned_of(tmp_path):
    model = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        pytest.warns(DistprobeWarning, match=r"self_attn\.out_proj never fired"),
        attach(model, optimizer, tmp_path, "activations", include="self_attn"),
    ):
        model(torch.randn(2, 3, 4)).sum().backward()
        optimizer.step()
    assert set(names(tmp_path)) == {"self_attn"}


def test_nested_tensors_are_read_without_their_padding(tmp_path):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    padding = torch.tensor([[False, False, True], [False, True, True]])
    with attach(model, None, tmp_path, "activations") as probe, torch.no_grad():
        output = model(torch.randn(2, 3, 4), src_key_padding_mask=padding)
        probe.step()
    row = shards(tmp_path, name="layers.1")[0]
    assert (row["numel"], row["l2"]) == (12, pytest.approx(output[~padding].norm().item()))


def test_a_frozen_encoder_stays_on_its_fused_path(tmp_path):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model, inputs = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    with torch.no_grad():
        expected = model(inputs)
        with attach(model, None, tmp_path, "activations"), torch.profiler.profile() as profile:
            assert torch.equal(model(inputs), expected)
    assert sum(e.name == "aten::_transformer_encoder_layer_fwd" for e in profile.events()) == 2
    assert names(tmp_path) == ["layers.0", "layers.1"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_between_steps_leaves_no_rows(tmp_path, mode):
    def job(run_dir, evaluate):
        models = {"policy": Toy(), "frozen": Toy(seed=1).requires_grad_(False).eval()}
        optimizer = torch.optim.SGD(models["policy"].parameters(), lr=0.1)
        with attach(models, optimizer, run_dir):
            for step in range(2):
                if evaluate and (step or mode is not torch.enable_grad):
                    models["policy"].eval()
                    with mode():
                        models["frozen"](batch(9)), models["policy"](batch(9))
                        models["policy"].layers[0](torch.ones(6))
                    models["policy"].train()
                with torch.no_grad():
                    target = models["frozen"](batch(step))
                (models["policy"](batch(step)) - target).square().mean().backward()
                optimizer.step()
        return fingerprints(run_dir, ("input", "activation", "param"))

    rows = job(tmp_path / "evaluated", evaluate=True)
    assert rows == job(tmp_path / "plain", evaluate=False)
    assert (1, "activation", "frozen.layers.1", 0) in rows


def test_a_model_that_goes_on_to_train_in_eval_mode_loses_one_step_and_says_so(tmp_path):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        pytest.warns(DistprobeWarning, match="eval mode at step 1"),
        attach(model, optimizer, tmp_path, "activations", include="head"),
    ):
        train(model, optimizer, 1)
        train(model.eval(), optimizer, 3)
    assert [row["step"] for row in shards(tmp_path)] == [0, 2, 3]


def test_a_step_holds_one_step_of_each_optimizer(tmp_path):
    models = {"a": Toy(), "b": Toy(seed=1)}
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models.values()]
    expected = {}
    with attach(models, optimizers, tmp_path):
        for step in range(2):
            for (key, model), optimizer in zip(models.items(), optimizers, strict=True):
                optimizer.zero_grad()
                (models["a"](batch(step)) * models["b"](batch(step))).sum().backward()
                expected[step, f"{key}.head.weight"] = model.head.weight.grad.clone()
                optimizer.step()
    for (step, name), gradient in expected.items():
        for kind in ("grad", "unclipped_grad"):
            assert_describes(*shards(tmp_path, kind=kind, step=step, name=name), gradient)


def test_a_replaced_optimizer_is_not_waited_for(tmp_path):
    model = Toy()
    old = torch.optim.SGD(model.head.parameters(), lr=0.1)
    with attach(model, old, tmp_path, "activations", include="head"):
        train(model, old)
        train(model, torch.optim.Adam(model.parameters()))
    assert [row["step"] for row in shards(tmp_path)] == [0, 1, 2, 3]


def test_lbfgs_has_the_gradient_at_the_weights_that_the_step_began_with(tmp_path):
    model, twin = Toy(), Toy()
    twin(batch(0)).square().mean().backward()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = model(batch(0)).square().mean()
        loss.backward()
        return loss

    with attach(model, optimizer, tmp_path):
        optimizer.step(closure)
        optimizer.step(closure=closure)
    first, second = shards(tmp_path, kind="grad", name="head.weight")
    assert_describes(first, twin.head.weight.grad)
    assert second["step"] == 1


def test_a_subclass_that_calls_its_parents_step_counts_once(tmp_path):
    class Logged(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    model = Toy()
    torch.optim.SGD(Toy().parameters())
    optimizer = Logged(model.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path, "grads"):
        train(model, optimizer, 3)
    assert [row["step"] for row in shards(tmp_path, name="head.bias")] == [0, 1, 2]


def test_updates_copied_from_master_weights_are_seen(tmp_path):
    model = Toy().bfloat16()
    before = model.head.weight.detach().float()
    masters = [p.detach().float() for p in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=0.1)
    with attach(model, optimizer, tmp_path, "updates"):
        model(batch(0).bfloat16()).sum().backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
    (row,) = shards(tmp_path, name="head.weight")
    assert row["dtype"] == "bfloat16" and row["l2"] > 0
    assert_describes(row, model.head.weight.float() - before)


def test_gradients_that_a_trainer_hides_get_a_warning_and_no_null_rows(tmp_path):
    model = Toy()
    optimizer = torch.optim.SGD([torch.zeros(3)], lr=0.1)
    with (
        pytest.warns(DistprobeWarning, match="moved it out of .grad"),
        attach(model, optimizer, tmp_path, ["grads", "params"]),
    ):
        model(batch(0)).sum().backward()
        model.zero_grad()
        optimizer.step()
    assert not shards(tmp_path, kind="grad")


def test_buffers_are_those_that_the_forward_used(tmp_path):
    model = nn.BatchNorm1d(8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path, "buffers"):
        train(model, optimizer, 1)
        used = model.running_mean.clone()
        train(model, optimizer, 1, first=1)
    assert_describes(*shards(tmp_path, step=1, name="running_mean"), used)


@pytest.mark.parametrize("unscale", [False, True])
def test_a_skipped_steps_finite_gradients_have_the_scale_divided_out_once(tmp_path, unscale):
    model, twin, scaler = Toy(), Toy(), torch.amp.GradScaler("cpu", init_scale=1024.0)
    twin(batch(0)).sum().backward()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, tmp_path, "grads"):
        scaler.scale(model(batch(0)).sum()).backward()
        model.head.bias.grad.fill_(float("inf"))
        if unscale:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
    assert bits(model) == bits(twin)
    assert_describes(*shards(tmp_path, name="head.weight"), twin.head.weight.grad)


class Container(torch.optim.Optimizer):
    """Hands its step on to other optimizers. With `copies`, it gives them its own rate first."""

    def __init__(self, model, copies):
        self.inner = [torch.optim.AdamW(part.parameters(), 1e-3) for part in model.children()]
        self.copies = copies
        super().__init__(model.parameters(), {"lr": 1e-3})

    def step(self):
        for optimizer in self.inner:
            if self.copies:
                optimizer.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            optimizer.step()


@pytest.mark.parametrize("scheduled", ["inner", "outer"])
def test_an_optimizer_that_wraps_others_gives_the_applied_rates_and_their_state(
    tmp_path, scheduled
):
    model = Toy()
    optimizer = Container(model, copies=scheduled == "outer")
    head = optimizer.inner[-1]
    schedule = torch.optim.lr_scheduler.StepLR(head if scheduled == "inner" else optimizer, 1, 0.5)
    with attach(model, optimizer, tmp_path, ["grads", "optimizer"], include="head.weight"):
        for step in range(3):
            train(model, optimizer, 1, first=step)
            schedule.step()
    assert [row["lr"] for row in shards(tmp_path, kind="grad")] == [1e-3, 5e-4, 2.5e-4]
    (row,) = shards(tmp_path, kind="optimizer_state", slot="exp_avg", step=2)
    assert_describes(row, head.state[model.head.weight]["exp_avg"])


@pytest.mark.parametrize("keys", [{"steps": "0-:10"}, {"include": "head"}, {"probes": []}])
def test_stop_on_nan_guards_what_is_not_selected(tmp_path, keys):
    model, twin = Toy(), Toy()
    train(twin, torch.optim.SGD(twin.parameters(), lr=0.1), 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with (
        pytest.raises(NonFiniteError, match=r"step 3, rank 0: the gradient of stem\.bias"),
        attach(model, optimizer, tmp_path, **{"probes": "grads", **keys}, stop_on_nan=True),
    ):
        train(model, optimizer, 3)
        model.stem.bias.register_hook(lambda gradient: gradient * float("nan"))
        train(model, optimizer, 1, first=3)
    assert bits(model) == bits(twin)
    (row,) = shards(tmp_path, kind="grad", step=3, name="stem.bias")
    assert row["n_nan"] == 6
