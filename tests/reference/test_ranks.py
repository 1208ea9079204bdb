"""The reference probe and `workload=ops` on real ranks."""

import contextlib
import io
import socket
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import distprobe
from tests.probe.jobs import bits
from tests.ranks import run_ranks
from tests.reference.jobs import Lambda, Rms, attach, draw, loss_of, outcome, stack

LAYOUTS = ("ddp", "zero", "fsdp", "fsdp_bf16", "fsdp1", "tp")


def _summed(module, x):
    total = x.detach().sum()
    dist.all_reduce(total)
    return x + total * 0


def _built(layout):
    from torch.distributed import fsdp
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import parallel

    model = stack(nn.LayerNorm(32), Rms(32, drops_term=True)).append(Lambda(_summed))
    layer = model[0]

    def off_in_one_element(x):
        y = F.linear(x, layer.weight, layer.bias)
        y.data[1, 2, 3] += 0.25
        return y

    if dist.get_rank() == 1:
        layer.forward = off_in_one_element
    mesh = dist.init_device_mesh("cpu", (2,))
    if layout in ("ddp", "zero"):
        model = nn.parallel.DistributedDataParallel(model)
    elif layout == "fsdp1":
        policy = fsdp.wrap.ModuleWrapPolicy([type(model[1])])
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu")
        )
    elif layout == "tp":
        columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
        plan = {"gate": columns(), "up": columns(), "down": rows()}
        parallel.parallelize_module(model[1], mesh, plan)
    else:
        policy = fsdp.MixedPrecisionPolicy(torch.bfloat16 if layout == "fsdp_bf16" else None)
        for unit in (model[1].up, model[1], model[2], model):
            fsdp.fully_shard(unit, mesh=mesh, mp_policy=policy)
    if layout == "zero":
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    return model, torch.optim.AdamW(model.parameters(), foreach=False)


def _train(layout, run_dir=None, **keys):
    model, optimizer = _built(layout)
    with attach(model, optimizer, run_dir, **keys) if run_dir else contextlib.nullcontext():
        for step in range(2):
            seed = step if layout == "tp" else step + 10 * dist.get_rank()
            loss_of(model(draw(4, 8, 32, seed=seed))).backward()
            optimizer.step()
            optimizer.zero_grad()
    return bits(model)


def _each_layout(root):
    warnings.simplefilter("ignore")
    unchanged = {name: _train(name, root / name, steps="1") == _train(name) for name in LAYOUTS}
    # A collective in a rerun would hang this one.
    return unchanged | {"alone": _train("fsdp", root / "alone", ranks="1") == _train("fsdp")}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("layouts")
    return root, run_ranks(_each_layout, 2, root)


@pytest.mark.parametrize("layout", [*LAYOUTS, "alone"])
def test_both_faults_are_found_and_training_is_bit_identical(trained, layout):
    root, unchanged = trained
    assert [rank[layout] for rank in unchanged] == [True, True]
    found = outcome(root / layout)
    wrong = {
        (row["name"], row["slot"], row["rank"]) for row in found.errors if row["error_ratio"] > 1
    }
    expected = {("0", "output", 1), ("2.norm", "grad.input", 1), ("2.norm", "grad.input", 0)}
    assert wrong == {fault for fault in expected if fault[2] == 1 or layout != "alone"}
    sharded = ("1.gate", "1.up", "1.down") if layout == "tp" else ()
    assert found.skipped == {
        "3": "it communicates with other ranks",
        **dict.fromkeys(sharded, "it is sharded by tensor parallelism"),
    }
    assert found.checked >= {("2.up", "grad.weight"), ("1", "down.input"), ("1.up.weight", "param")}


def test_diagnose_names_the_rank_the_host_and_the_element(trained):
    matmul, norm = outcome(trained[0] / "ddp").findings()
    assert (matmul.name, matmul.ranks, matmul.step, matmul.severity) == ("0", (1,), 1, "error")
    assert socket.gethostname() in matmul.message
    assert "element [1, 2, 3]" in matmul.evidence[0]
    assert (norm.name, norm.ranks) == ("2.norm", (0, 1))
    rows = distprobe.open_run(trained[0] / "ddp").sql(matmul.query).to_pylist()
    assert [row["error_ratio"] > 1 for row in rows] == [False, True]


def _ops(root):
    from distprobe.capture import main

    matmul, gelu, calls = torch.matmul, F.gelu, []

    def wrong(a, b):
        y = matmul(a, b)
        y.data[0, 1, 2] += 4
        return y

    def last_bit(x, **keys):
        y = gelu(x, **keys)
        y.data.view(torch.int16)[0, 0, 0] ^= not keys
        return y

    def unsteady(x, gate=F.silu):
        # Differs in the last bit from call to call, on every rank, as atomic additions do.
        calls.append(1)
        y = gate(x)
        y.data.view(torch.int16)[0, len(calls) % 4, dist.get_rank()] ^= 1
        return y

    def run(name, *keys):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            status = main(["workload=ops", f"run_dir={root / name}", "ops.size=32", *keys])
        return status, printed.getvalue()

    healthy = run("healthy", "ops.steps=1")
    with contextlib.ExitStack() as faults:
        faults.enter_context(mock.patch.object(F, "silu", unsteady))
        if dist.get_rank() == 1:
            faults.enter_context(mock.patch.object(torch, "matmul", wrong))
        if dist.get_rank() == 2:
            faults.enter_context(mock.patch.object(F, "gelu", last_bit))
        return healthy, run("faulty", "ops.dtypes=bfloat16")


def test_ops_passes_healthy_ranks_and_names_those_that_are_off(tmp_path):
    healthy, faulty = zip(*run_ranks(_ops, 3, tmp_path), strict=True)
    assert [status for status, _ in healthy] == [0, 0, 0]
    assert "42 operations are right on 3 ranks" in healthy[0][1]
    assert [status for status, _ in faulty] == [1, 1, 1]
    host = socket.gethostname()
    first, second = (line for line in faulty[0][1].splitlines() if line.startswith("WRONG"))
    assert "matmul_bfloat16" in first and f"is wrong on rank 1 ({host})" in first
    assert "gelu_bfloat16" in second and f"the other ranks' on rank 2 ({host})" in second


@pytest.mark.parametrize("key", ["ops.size=40", "ops.dtypes=[]", "ops.dtypes=int8", "ops.steps=0"])
def test_ops_refuses_a_bad_key(tmp_path, capsys, key):
    from distprobe.capture import main

    assert main(["workload=ops", f"run_dir={tmp_path / 'run'}", key]) == 2
    assert key.split("=")[0] in capsys.readouterr().err
