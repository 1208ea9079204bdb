"""On a real GPU: errors, stuck streams, host syncs, graph captures and the device budget."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distprobe
from distprobe import DistprobeWarning
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards
from tests.stats.oracle import DEVICE

pytestmark = pytest.mark.skipif(DEVICE == "cpu", reason="set DISTPROBE_TEST_DEVICE=cuda")
N_PARAMETERS = len(list(Toy(depth=1).parameters()))


def job(kind=torch.optim.SGD, **keys):
    model = Toy(depth=1).to(DEVICE)
    return model, kind(model.parameters(), **{"lr": 0.125, **keys})


def step(model, optimizer, inputs):
    optimizer.zero_grad()
    loss = model(inputs).square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def flushed(probe):
    probe._session().output.writer.pause(None)


def on_cpu(model, of=lambda p: p):
    return {name: of(p).detach().cpu().clone() for name, p in model.named_parameters()}


def assert_rows(run_dir, number, kind, expected):
    rows = shards(run_dir, step=number, kind=kind)
    assert sorted(row["name"] for row in rows) == sorted(expected), (number, kind)
    for row in rows:
        assert_describes(row, expected[row["name"]])


@contextlib.contextmanager
def polling(probe):
    """Keep the writer flushing, far more often than it would."""
    done = threading.Event()

    def poll():
        while not done.wait(0.001):
            probe._session().output.writer.flush_soon()

    thread = threading.Thread(target=poll)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _fail_in_step_two(run_dir, nccl):
    model, optimizer = job()
    if nccl:
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        dist.all_reduce(torch.ones(1, device=DEVICE))
    inputs, outside = batch(0).to(DEVICE), torch.tensor([10**6], device=DEVICE)
    probes = {"activations": {}, "grads": {"tensors": True}}
    attach(model, optimizer, run_dir, probes, on_error="warn")
    for _ in range(2):
        step(model, optimizer, inputs)
    loss = model(inputs).square().mean()
    torch.cuda.synchronize()
    if nccl:
        # NCCL's watchdog meets the error as it polls this collective, and aborts the process.
        torch.cuda._sleep(10**9)
        inputs[outside] = 0
        dist.all_reduce(inputs, async_op=True)
        time.sleep(80)
    inputs[outside] = 0
    loss.backward()
    optimizer.step()
    torch.cuda.synchronize()


@pytest.mark.parametrize(("nccl", "status"), [(False, 1), (True, -signal.SIGABRT)])
def test_a_device_side_assert_loses_no_row_and_keeps_the_exit_status(tmp_path, nccl, status):
    code = f"import {__name__} as t; t._fail_in_step_two({str(tmp_path)!r}, {nccl})"
    keys = {"cwd": Path(__file__).parents[2], "env": os.environ | {"NCCL_SOCKET_IFNAME": "lo"}}
    ended = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, timeout=180, **keys
    )
    said = ended.stderr[-4000:]
    assert ended.returncode == status and "device-side assert" in ended.stderr, said
    assert {(row["step"], row["kind"]) for row in shards(tmp_path)} == {
        *((0, "activation"), (0, "grad"), (1, "activation"), (1, "grad"), (2, "activation"))
    }, said


def test_rows_before_a_stuck_kernel_are_written_while_it_runs(tmp_path):
    model, optimizer = job(fused=True)
    inputs, scaler = batch(0).to(DEVICE), torch.amp.GradScaler(DEVICE, init_scale=64)
    with attach(model, optimizer, tmp_path, ["activations", "grads"]) as probe:
        for number in range(3):
            optimizer.zero_grad()
            loss = scaler.scale(model(inputs).square().mean())
            if number == 2:
                torch.cuda._sleep(8 * 10**9)  # cycles, so about four seconds
            loss.backward()
            scaler.step(optimizer)
            scaler.update()
        flushed(probe)
        during, stuck = shards(tmp_path, step=2), not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    assert stuck, "a hook or the writer waited for the stream"
    assert [(row["kind"], row["loss_scale"]) for row in during] == [("activation", 64)]
    assert len(shards(tmp_path, step=2, kind="grad")) == N_PARAMETERS


@pytest.mark.parametrize("keys", [{}, {"flight": 8}], ids=["health", "flight"])
def test_no_hook_synchronises_under_a_grad_scaler(tmp_path, keys):
    model, optimizer = job(torch.optim.AdamW, fused=True, lr=torch.tensor(2.0**-7, device=DEVICE))
    inputs, scaler = batch(0).to(DEVICE), torch.amp.GradScaler(DEVICE, init_scale=64)
    with attach(model, optimizer, tmp_path, "health", **keys) as probe:
        try:
            for number in range(4):
                # The first steps check each kernel, which waits.
                torch.cuda.set_sync_debug_mode("error" if number >= 2 else "default")
                optimizer.zero_grad()
                with torch.autocast(DEVICE, torch.float16):
                    loss = model(inputs).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
                probe.log("twice", 2 * loss)
            flushed(probe)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        probe._session().rows.flush(release=True)
    rows = shards(tmp_path, step=3, kind="grad")
    assert [(row["loss_scale"], row["lr"]) for row in rows] == [(64, 2.0**-7)] * N_PARAMETERS
    assert_describes(shards(tmp_path, step=3, name="loss")[0], loss.detach().cpu())


def test_the_pulse_never_synchronises_and_places_a_nan(tmp_path):
    model, optimizer = job(torch.optim.AdamW, fused=True, lr=1e-3)
    inputs, norms = batch(0).to(DEVICE), []
    model.layers[0].register_forward_hook(lambda _, __, y: y * (np.nan if number == 15 else 1))
    with attach(model, optimizer, tmp_path, "monitor"):
        try:
            for number in range(16):
                torch.cuda.set_sync_debug_mode("error" if number >= 12 else "default")
                step(model, optimizer, inputs)
                norms.append(torch.cat([p.grad.flatten() for p in model.parameters()]).norm())
        finally:
            torch.cuda.set_sync_debug_mode("default")
    found = [row["l2"] for row in shards(tmp_path, kind="pulse", name="unclipped_grad")]
    assert found[:15] == pytest.approx([norm.item() for norm in norms[:15]], rel=1e-5)
    first = distprobe.open_run(tmp_path).diagnose().findings[0]
    assert (first.rule, first.step, first.name) == ("non_finite", 15, "layers.0")


@pytest.mark.parametrize("whole_step", [True, False])
def test_a_capture_survives_the_writer_and_its_replays_are_read(tmp_path, whole_step):
    model, optimizer = job()
    inputs, graph, expected = batch(0).to(DEVICE), torch.cuda.CUDAGraph(), []
    with attach(model, optimizer, tmp_path, {"health": {}, "grads": {"tensors": True}}) as probe:
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            for _ in range(3):
                step(model, optimizer, inputs)
        torch.cuda.synchronize()
        optimizer.zero_grad()
        with pytest.warns(DistprobeWarning, match="CUDA graph"), torch.cuda.graph(graph):
            with polling(probe):
                loss = model(inputs).square().mean()
                loss.backward()
                time.sleep(0.5)
            if whole_step:
                optimizer.step()
        for number in range(2):
            inputs.copy_(batch(number + 1))
            before = on_cpu(model)
            graph.replay()
            if not whole_step:
                optimizer.step()
            change = {name: after - before[name] for name, after in on_cpu(model).items()}
            grads, losses = on_cpu(model, lambda p: p.grad), {"loss": loss.detach().cpu().clone()}
            expected.append({"param": before, "grad": grads, "update": change, "logged": losses})
    for number, kinds in enumerate(expected, start=3):
        for kind, tensors in kinds.items():
            assert_rows(tmp_path, number, kind, tensors)


@pytest.mark.parametrize("how", ["make_graphed_callables", "reduce-overhead"])
def test_gradients_are_read_when_torch_makes_the_graphs(tmp_path, how):
    model, optimizer = job()
    inputs, expected = batch(0).to(DEVICE), []
    probes = "health" if how == "make_graphed_callables" else ["grads", "params"]
    with attach(model, optimizer, tmp_path, probes) as probe, polling(probe):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DistprobeWarning)
            if how == "reduce-overhead":
                graphed = torch.compile(model, mode=how)
            else:
                graphed = torch.cuda.make_graphed_callables(model, (inputs,))
        for number in range(4):
            step(graphed, optimizer, batch(number).to(DEVICE))
            expected.append(on_cpu(model, lambda p: p.grad))
    for number, grads in enumerate(expected):
        assert_rows(tmp_path, number, "grad", grads)


def test_device_memory_stays_within_the_budget_and_the_kernels_scratch(tmp_path):
    budget, scratch = 40 * 10**6, 24 * 10**6
    model = nn.Sequential(*(nn.Linear(2048, 2048, bias=False) for _ in range(16))).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    inputs = torch.randn(8, 2048, device=DEVICE)

    def peak(steps):
        torch.cuda.reset_peak_memory_stats()
        for _ in range(steps):
            step(model, optimizer, inputs)
        return torch.cuda.max_memory_allocated()

    plain = peak(2)
    probes = {"health": {}, "grads": {"tensors": True, "directions": True, "steps": 7}}
    with (
        pytest.warns(DistprobeWarning, match="one captured step in 8"),
        attach(model, optimizer, tmp_path, probes, device_budget=budget),
    ):
        probed = peak(8)
    assert probed - plain <= budget + scratch, (plain, probed)
    updated = sorted(row["name"] for row in shards(tmp_path, kind="update"))
    assert updated == sorted(dict(model.named_parameters()))
    run, gradient = distprobe.open_run(tmp_path), model[3].weight.grad.cpu().numpy()
    np.testing.assert_array_equal(run.tensor("3.weight", step=7, kind="grad"), gradient)
    signs = run.tensor("3.weight", step=7, kind="grad", directions=True)
    np.testing.assert_array_equal(signs, gradient > 0)
