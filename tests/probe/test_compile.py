"""Probes under torch.compile: the same results, the same rows, and no extra graph."""

from contextlib import nullcontext

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from distprobe import DistprobeWarning
from tests.probe.jobs import Toy, attach, batch, bits, shards, train


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


class Checkpointed(Toy):
    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False)
        return self.head(x)


def job(style, run_dir, backend="aot_eager", **keys):
    """Returns the weights and the number of graphs that were compiled."""
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    options = {"backend": counter, "fullgraph": True}
    model = raw = Checkpointed(depth=3) if style == "checkpointed" else Toy(depth=3)
    optimizer = torch.optim.Adam(model.parameters())
    early = run_dir and style == "after_attach" and attach(model, optimizer, run_dir, **keys)
    if style == "blocks_wrapped":
        for index, layer in enumerate(model.layers):
            model.layers[index] = torch.compile(layer, **options)
    elif style == "blocks_in_place":
        for layer in model.layers:
            layer.compile(**options)
    elif style == "function":
        model = torch.compile(lambda x: raw(x) * 1, **options)
    elif style != "eager":
        model = torch.compile(model, **options)
    given = raw if style == "function" else model
    with early or (attach(given, optimizer, run_dir, **keys) if run_dir else nullcontext()):
        train(model, optimizer, 4)
    return bits(raw), counter.frame_count


def norms(run_dir):
    rows = (row for row in shards(run_dir) if row["kind"] != "timing")
    return {(r["step"], r["kind"], r["name"], r["slot"], r["call"]): r["l2"] for r in rows}


STYLES = ["before_attach", "after_attach", "blocks_wrapped", "blocks_in_place", "function"]


@pytest.mark.parametrize("style", [*STYLES, "checkpointed"])
def test_every_probe_adds_no_graph_and_gives_the_eager_rows(tmp_path, style):
    assert job(style, tmp_path / "compiled", steps="1,3") == job(style, None)
    job("eager", tmp_path / "eager", steps="1,3")
    assert norms(tmp_path / "compiled") == pytest.approx(norms(tmp_path / "eager"), rel=1e-4)


@pytest.mark.parametrize("style", ["blocks_wrapped", "blocks_in_place"])
def test_blocks_still_share_their_graph_when_only_one_is_selected(tmp_path, style):
    keys = {"probes": ["activations", "activation_grads"], "include": "layers.1.up"}
    assert job(style, tmp_path, **keys) == job(style, None)
    assert [row["name"] for row in shards(tmp_path)] == ["layers.1.up"] * 8


def test_inductor_gives_the_same_bits_in_fp32(tmp_path):
    assert job("before_attach", tmp_path, "inductor") == job("before_attach", None, "inductor")
    assert len(shards(tmp_path, kind="activation_grad")) == 4 * 3


def test_reading_16_bit_activations_in_compiled_code_is_warned_of(tmp_path):
    model = torch.compile(Toy(), backend="aot_eager", fullgraph=True)
    optimizer = torch.optim.Adam(model.parameters())
    with (
        pytest.warns(DistprobeWarning, match="changes what the compiler fuses"),
        attach(model, optimizer, tmp_path, "activations"),
        torch.autocast("cpu", torch.bfloat16),
    ):
        train(model, optimizer, 1)


def test_attaching_after_the_first_compiled_call_warns_and_still_has_gradients(tmp_path):
    model = torch.compile(Toy(), backend="aot_eager")
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, 1)
    with (
        pytest.warns(DistprobeWarning, match=r"never fired.*torch\.compiler\.reset"),
        attach(model, optimizer, tmp_path, ["activations", "grads"]),
    ):
        train(model, optimizer, 1)
    assert {(row["step"], row["kind"]) for row in shards(tmp_path)} == {(1, "grad")}


def test_a_compiled_optimizer_step_is_still_a_step(tmp_path):
    model = Toy(depth=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    with attach(model, optimizer, tmp_path, "grads"):
        for index in range(3):
            model(batch(index)).sum().backward()
            step()
    assert [row["step"] for row in shards(tmp_path, name="head.bias")] == [0, 1, 2]


def test_gradient_probes_leave_the_compiled_graph_as_it_is(tmp_path):
    model, graphs = Toy(depth=1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    compiled = torch.compile(lambda x: model(x) * 1, backend=lambda g, _: graphs.append(g) or g)
    with attach(model, optimizer, tmp_path, "grads"):
        train(compiled, optimizer)
    assert ["distprobe" in graph.code for graph in graphs] == [False]
    assert [row["step"] for row in shards(tmp_path, name="head.bias")] == [0, 1]


def test_an_exported_model_holds_nothing_of_ours(tmp_path):
    model = Toy(depth=1)
    with attach(model, None, tmp_path):
        program = torch.export.export(model, (batch(0),))
    assert "distprobe" not in program.graph_module.code
