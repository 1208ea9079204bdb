"""Quantised weights, held to the values that their layers really multiply by."""

import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn

import distprobe
from distprobe.cli import main
from tests.probe.jobs import assert_describes, attach, summary
from tests.ranks import run_ranks
from tests.stacks import use_stacks

WIDTH, STEPS = 128, 3
DECODED = ("nf4", "nf4-in-bf16", "int8", "ao-float8", "ao-int8", "ao-nf4")


def base_layer(kind):
    import bitsandbytes as bnb
    from torchao import quantization

    torch.manual_seed(0)
    if kind in ("nf4", "nf4-in-bf16"):
        storage = torch.uint8 if kind == "nf4" else torch.bfloat16
        keys = {"quant_type": "nf4", "quant_storage": storage, "compute_dtype": torch.float32}
        return bnb.nn.Linear4bit(WIDTH, WIDTH, bias=False, **keys).to("cpu")
    if kind == "int8":
        return bnb.nn.Linear8bitLt(WIDTH, WIDTH, bias=False, has_fp16_weights=False).to("cpu")
    layer = nn.Linear(WIDTH, WIDTH, bias=False).requires_grad_(False)
    if kind == "ao-nf4":
        layer.weight = nn.Parameter(quantization.to_nf4(layer.weight), requires_grad=False)
        layer.forward = lambda x: x @ layer.weight.to(x.dtype).T
    elif kind == "ao-float8":
        quantization.quantize_(layer, quantization.Float8WeightOnlyConfig())
    else:
        quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


class Adapted(nn.Module):
    """A frozen layer with a low-rank adapter, as in QLoRA."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down, self.up = nn.Linear(WIDTH, 4), nn.Linear(4, WIDTH)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def train(model, run_dir, saves=False):
    """The losses, and distprobe's warnings."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    generator, losses = torch.Generator().manual_seed(dist.get_rank()), []
    with (
        warnings.catch_warnings(record=True) as caught,
        attach(model, optimizer, run_dir) if run_dir else nullcontext(),
    ):
        warnings.simplefilter("always")
        for _ in range(STEPS):
            loss = model(torch.randn(16, WIDTH, generator=generator)).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        if saves and dist.get_rank() == 0:
            torch.save(model.module.state_dict(), run_dir / "model.pt")
    return losses, [str(w.message) for w in caught if "distprobe" in str(w.message)]


def shard(module):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    return fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def float8_model():
    from torchao import float8

    torch.manual_seed(0)
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    return float8.convert_to_float8_training(nn.Sequential(nn.Linear(WIDTH, 32)), config=config)


def all_jobs(root):
    use_stacks()
    results = {}
    for kind in DECODED:
        model = Adapted(base_layer(kind))
        probed = train(
            nn.parallel.DistributedDataParallel(model, init_sync=False), root / kind, True
        )
        plain = train(
            nn.parallel.DistributedDataParallel(Adapted(base_layer(kind)), init_sync=False), None
        )
        results[kind] = plain, probed, model.base(torch.eye(WIDTH)).T.detach()
    codes = base_layer("nf4-in-bf16").weight.data.clone().view(torch.uint8)
    runs = [train(shard(Adapted(base_layer("nf4-in-bf16"))), r) for r in (None, root / "sharded")]
    results["sharded"] = *runs, codes
    runs = [train(shard(float8_model()), run_dir) for run_dir in (None, root / "float8")]
    results["float8"] = *runs, float8_model()[0].weight._tensor.detach().clone()
    return results


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("quantized")


@pytest.fixture(scope="module")
def results(root):
    return run_ranks(all_jobs, 2, root)[0]


@pytest.mark.parametrize("kind", [*DECODED, "sharded", "float8"])
def test_training_is_unchanged_and_nothing_is_reported(root, results, kind):
    (plain, _), (probed, messages), _ = results[kind]
    assert probed == plain and messages == []
    assert main(["merge", str(root / kind)]) == 0
    assert distprobe.open_run(root / kind).diagnose().findings == ()


@pytest.mark.parametrize("kind", DECODED)
def test_a_frozen_weight_has_the_values_that_its_layer_applies(root, results, kind):
    rows, applied = summary(root / kind), results[kind][2]
    expected = distprobe.tensor_stats(applied)
    for step in range(STEPS):
        row = rows[step, "param", "base.weight", "", 0]
        assert row["global_shape"] == [WIDTH, WIDTH] and row["replicas_agree"]
        # LLM.int8's product is rounded to half precision.
        error = 1e-3 if kind == "int8" else 1e-5
        assert row["l2"] == pytest.approx(applied.double().norm().item(), rel=error)
        assert row["sketch"] == pytest.approx(list(expected.sketch), abs=error * expected.l2)


@pytest.mark.parametrize("kind", DECODED)
def test_a_saved_weights_codes_and_scales_are_checked(root, results, kind):
    assert main(["merge", str(root / kind)]) == 0
    rows = distprobe.open_run(root / kind).checkpoints(is_weight=True).to_pylist()
    assert {row["matches_live"] for row in rows} == {True}
    assert sum(row["tensor"].startswith("base.") for row in rows) >= 2


def test_sharded_codes_are_marked_as_packed_and_read_as_bytes(root, results):
    rows = summary(root / "sharded")
    assert (0, "param", "base.weight", "", 0) not in rows
    row = rows[0, "param", "base.weight", "packed", 0]
    assert row["dtype"] == "uint8"
    assert_describes(row, *results["sharded"][2].chunk(2))


def test_a_weight_that_trains_in_float8_has_its_full_precision_values(root, results):
    rows = summary(root / "float8")
    assert_describes(rows[0, "param", "0.weight", "", 0], results["float8"][2])
    # Adam's first step moves each weight by the learning rate.
    assert rows[0, "update", "0.weight", "", 0]["abs_max"] == pytest.approx(1e-3, rel=1e-2)
