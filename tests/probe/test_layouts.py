"""In every layout the summary equals NumPy on the gathered tensor, and training is unchanged."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    PrepareModuleOutput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

from distprobe.format.names import unwrapped
from tests.probe.jobs import (
    Toy,
    assert_describes,
    assert_sketches,
    attach,
    batch,
    bits,
    shards,
    summary,
    whole,
)
from tests.ranks import run_ranks

WORLD = 4


def ddp(model, **options):
    return DistributedDataParallel(model, **options), dist.get_rank()


def fsdp(model, mesh=None, **options):
    mesh = init_device_mesh("cpu", (WORLD,)) if mesh is None else mesh
    for module in (*model.layers, model):
        # Gloo in torch 2.8 sums when it is asked to average.
        fully_shard(module, mesh=mesh, **options).set_force_sum_reduction_for_comms(True)
    return model, dist.get_rank()


def hsdp(model):
    return fsdp(model, init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))


def tp(model, mesh=None):
    mesh = init_device_mesh("cpu", (WORLD,)) if mesh is None else mesh
    for layer in model.layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model, 0


def sequence_parallel(model):
    mesh = init_device_mesh("cpu", (WORLD,))
    plan = {
        "stem": PrepareModuleOutput(output_layouts=Replicate(), desired_output_layouts=Shard(1)),
        "head": PrepareModuleInput(
            input_layouts=Shard(1), desired_input_layouts=Replicate(), use_local_output=True
        ),
        "layers.*.norm": SequenceParallel(),
        "layers.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "layers.*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh, plan), 0


def fsdp_tp(model):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    return fsdp(tp(model, mesh["tp"])[0], mesh["dp"])[0], mesh["dp"].get_local_rank()


LAYOUTS = {
    "ddp": ddp,
    "ddp_bucket_views": partial(ddp, gradient_as_bucket_view=True),
    "ddp_no_sync": ddp,
    "ddp_wrapped_after_attach": ddp,
    "zero": ddp,
    "fsdp": fsdp,
    "fsdp_no_sync": fsdp,
    "fsdp_wrapped_after_attach": fsdp,
    "fsdp_bf16": partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)),
    "hsdp": hsdp,
    "tp": tp,
    "sequence_parallel": sequence_parallel,
    "fsdp_tp": fsdp_tp,
}


def backward(model, step, dp_rank, accumulate):
    if accumulate:
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(False)
        with getattr(model, "no_sync", nullcontext)():
            model(batch(step + 50, dp_rank)).float().square().mean().backward()
        if hasattr(model, "set_requires_gradient_sync"):
            model.set_requires_gradient_sync(True)
    model(batch(step, dp_rank)).float().square().mean().backward()


def job(name, run_dir):
    """Two steps: probed if there is a `run_dir`, else noting every whole tensor by hand."""
    raw, probe = Toy(), None
    if run_dir and name.endswith("after_attach"):
        probe = attach(raw, None, run_dir)
    model, dp_rank = LAYOUTS[name](raw)
    if name == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, foreach=False)
    if run_dir and probe is None:
        probe = attach(model, optimizer, run_dir)
    named = {unwrapped(key): parameter for key, parameter in model.named_parameters()}
    truth = {}

    def note(step, kind, tensors, slot=""):
        if not run_dir:
            truth.update({(step, kind, key, slot): whole(t) for key, t in tensors.items()})

    def note_output(key, module, args, output):
        truth.setdefault((step, "activation", key, ""), []).append(whole(output) + 0)
        gradients = truth.setdefault((step, "activation_grad", key, ""), [])
        output.register_hook(lambda gradient: gradients.append(whole(gradient) + 0))

    for index, layer in enumerate(raw.layers if not run_dir else ()):
        layer.register_forward_hook(partial(note_output, f"layers.{index}"))
    for step in range(2):
        note(step, "param", named)
        backward(model, step, dp_rank, name.endswith("no_sync"))
        note(step, "unclipped_grad", {key: p.grad for key, p in named.items()})
        for parameter in named.values():
            parameter.grad.mul_(0.25)
        note(step, "grad", {key: p.grad for key, p in named.items()})
        optimizer.step()
        optimizer.zero_grad()
        if not run_dir:
            before = {key: truth[step, "param", key, ""] for key in named}
            note(step, "update", {key: whole(p) - before[key] for key, p in named.items()})
        state = optimizer.optim.state if name == "zero" else optimizer.state
        for slot in ("exp_avg", "exp_avg_sq"):
            moments = {key: state[p][slot] for key, p in named.items() if p in state}
            note(step, "optimizer_state", moments, slot)
    if probe:
        probe.close()
    return truth, bits(model)


def collectives(name, run_dir):
    model, dp_rank = LAYOUTS[name](Toy())
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    probe = attach(model, optimizer, run_dir) if run_dir else nullcontext()
    with probe, torch.profiler.profile() as profile:
        backward(model, 0, dp_rank, False)
        optimizer.step()
        if run_dir:
            probe.checkpoint(run_dir / "saved")
    return sorted(event.name for event in profile.events() if event.name.startswith("gloo:"))


def tp_activations(run_dir):
    model, _ = tp(Toy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    probes = ["activations", "activation_grads"]
    with attach(model, optimizer, run_dir, probes, include="layers.0.{up,down}"), CommDebugMode():
        model(batch(0)).sum().backward()
        optimizer.step()


def all_jobs(root):
    results = {}
    for name in LAYOUTS:
        results[name] = (*job(name, None), job(name, root / name)[1])
    for name in ("ddp", "fsdp_tp", "sequence_parallel"):
        results["collectives", name] = [
            collectives(name, d) for d in (None, root / f"count-{name}")
        ]
    tp_activations(root / "tp-activations")
    model, dp_rank = fsdp(Toy())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, root / "some-ranks", "grads", ranks="0,3"):
        backward(model, 0, dp_rank, False)
        optimizer.step()
    return results


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return root, run_ranks(all_jobs, WORLD, root)


@pytest.mark.parametrize("name", LAYOUTS)
def test_weights_are_bit_identical_with_every_probe_on(jobs, name):
    for rank in jobs[1]:
        _, plain, probed = rank[name]
        assert plain == probed


@pytest.mark.parametrize("name", LAYOUTS)
def test_summary_equals_numpy_on_the_gathered_tensor(jobs, name):
    root, ranks = jobs
    rows = summary(root / name)
    truth = {key: value for rank in ranks for key, value in rank[name][0].items()}
    unchecked = {key[:4] for key in rows if key[1] not in ("input", "local_grad", "logged")}
    assert unchecked == truth.keys()
    for key, tensor in truth.items():
        row = rows[(*key, 0)]
        assert row["complete"], key
        if key[1].startswith("activation"):
            assert_describes(row, *(t for rank in ranks for t in rank[name][0][key]))
        elif row["layout"] == "partial":
            assert row["l2"] is None
            assert_sketches(row["sketch"], tensor, str(key))
        else:
            assert row["layout"] == "global", key
            assert row["replicas_agree"] in (True, None), key
            assert row["global_shape"] == list(tensor.shape)
            assert_describes(row, tensor)


@pytest.mark.parametrize("name", LAYOUTS)
def test_local_gradients_add_up_to_the_reduced_one(jobs, name):
    root, ranks = jobs
    sums = {}
    for row in shards(root / name, kind="local_grad", step=1):
        term = np.array(row["sketch"]) * row["reduce_scale"] / row["n_replicas"]
        sums[row["name"]] = sums.get(row["name"], 0) + term
    assert len(sums) == 16
    for key, total in sums.items():
        assert_sketches(total, ranks[0][name][0][1, "unclipped_grad", key, ""], key)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "tp", "fsdp_tp"])
def test_gradients_are_in_the_order_of_backward(jobs, name):
    rows = shards(jobs[0] / name, kind="grad", step=0, rank=0)
    modules = list(dict.fromkeys(row["name"].rpartition(".")[0] for row in rows))
    blocks = [f"layers.{n}.{part}" for n in (1, 0) for part in ("down", "up", "norm")]
    assert modules == ["head", *blocks, "stem"]


@pytest.mark.parametrize("name", ["ddp", "fsdp_tp", "sequence_parallel"])
def test_no_collective_is_added(jobs, name):
    for rank in jobs[1]:
        plain, probed = rank["collectives", name]
        assert plain and plain == probed


def test_empty_shards_have_rows(jobs):
    rows = shards(jobs[0] / "fsdp", kind="grad", step=0, name="stem.bias")
    assert [(row["shard"], row["numel"]) for row in rows] == [(0, 2), (1, 2), (2, 2), (3, 0)]


def test_a_norm_under_sequence_parallelism_has_partial_gradients(jobs):
    rows = summary(jobs[0] / "sequence_parallel")
    assert rows[0, "grad", "layers.0.norm.weight", "", 0]["layout"] == "partial"


@pytest.mark.parametrize(
    ("name", "replicas", "dp_ranks"),
    [
        ("ddp", 4, [0, 1, 2, 3]),
        ("fsdp", 1, [0, 1, 2, 3]),
        ("hsdp", 2, [0, 1, 2, 3]),
        ("tp", 4, [0, 0, 0, 0]),
        ("fsdp_tp", 2, [0, 0, 1, 1]),
    ],
)
def test_rows_say_who_holds_replicas_and_who_shares_a_batch(jobs, name, replicas, dp_ranks):
    rows = shards(jobs[0] / name, kind="param", step=0, name="layers.0.norm.weight")
    assert [row["n_replicas"] for row in rows] == [replicas] * WORLD
    assert [row["dp_rank"] for row in rows] == dp_ranks
    assert {row["dp_size"] for row in rows} == {max(dp_ranks) + 1}


def test_fsdp_policy_sets_the_compute_dtype(jobs):
    rows = shards(jobs[0] / "fsdp_bf16", kind="grad")
    assert {(row["dtype"], row["compute_dtype"]) for row in rows} == {("float32", "bfloat16")}


def test_tensor_parallel_outputs_merge_into_the_whole_activation(jobs):
    rows, model = summary(jobs[0] / "tp-activations"), Toy()
    block = model.layers[0]
    up = block.up(block.norm(model.stem(batch(0))))
    for name, tensor in {"up": up, "down": block.down(torch.tanh(up))}.items():
        for kind in ("activation", "activation_grad"):
            row = rows[0, kind, f"layers.0.{name}", "", 0]
            assert (row["layout"], row["numel"]) == ("global", tensor.numel())
        assert_sketches(rows[0, "activation", f"layers.0.{name}", "", 0]["sketch"], tensor)


def test_some_ranks_of_a_sharded_tensor_are_not_complete(jobs):
    assert {row["rank"] for row in shards(jobs[0] / "some-ranks")} == {0, 3}
    assert not summary(jobs[0] / "some-ranks")[0, "grad", "stem.weight", "", 0]["complete"]
