"""The timing probe on a real GPU. Each scenario has a process of its own."""

import threading
import time
import warnings

import pytest
import torch
import torch.distributed as dist

from distprobe.format.schema import TIMING
from tests.probe.jobs import attach, shards
from tests.probe.progress.jobs import Slow, SlowSGD, tokens
from tests.ranks import run_ranks
from tests.stats.oracle import DEVICE

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="set DISTPROBE_TEST_DEVICE=cuda")
pytestmark = needs_gpu


def alone(scenario, *args):
    return run_ranks(scenario, 1, *args, process_group=False, timeout=60)[0]


def rows_of(run_dir):
    return [{key: row[key] for key in ("step", *TIMING.names)} for row in shards(run_dir)]


def device_sleep():
    """A function that keeps the stream busy for so many seconds, and returns at once."""
    for _ in range(2):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda._sleep(200_000_000)
        torch.cuda.synchronize()
    rate = 200_000_000 / (time.perf_counter() - start)
    return lambda seconds: torch.cuda._sleep(int(seconds * rate))


def job(forward=0.0, backward=0.0, update=0.0):
    model = Slow(forward, backward, device_sleep()).to(DEVICE)
    optimizer, batch = SlowSGD(model, update), tokens(DEVICE)

    def step():
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()

    # The first launch of each kernel loads it, which waits for the device.
    step(), step()
    torch.cuda.synchronize()
    return model, optimizer, step


def _running_ahead(run_dir):
    model, optimizer, step = job(0.04, 0.08, 0.02)
    threads, kept, allocated = set(), [], []

    def noting(original):
        return lambda *args: threads.add(threading.current_thread().name) or original(*args)

    for name in ("record", "query", "elapsed_time"):
        setattr(torch.cuda.Event, name, noting(getattr(torch.cuda.Event, name)))
    with attach(model, optimizer, run_dir, "timing"):
        step()
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        for _ in range(12):
            kept.append(torch.empty(1000, device=DEVICE))
            time.sleep(0.01)
            step()
            allocated.append(torch.cuda.memory_allocated())
        torch.cuda.set_sync_debug_mode("default")
        ahead = not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
    return ahead, threads, allocated, torch.cuda.mem_get_info()[1]


def test_the_times_are_the_devices_and_the_host_runs_ahead(tmp_path):
    ahead, threads, allocated, total = alone(_running_ahead, tmp_path)
    rows = rows_of(tmp_path)
    assert ahead and threads == {"MainThread"}, (ahead, threads, rows)
    assert [row["step"] for row in rows] == list(range(13)), rows
    for row in rows[3:]:
        found = [row[f"{name}_seconds"] for name in ("forward", "backward", "optimizer", "step")]
        assert found == pytest.approx([0.04, 0.08, 0.02, 0.14], rel=0.25), rows
        # The host slept for 10 ms before each step, while the device still had work.
        assert row["data_seconds"] < 0.002, rows
    assert [row["device_bytes"] for row in rows[1:]] == pytest.approx(allocated, abs=2048), rows
    assert rows[-1]["device_peak_bytes"] >= rows[-1]["device_bytes"], rows
    assert rows[-1]["device_total_bytes"] == pytest.approx(total, rel=0.02), rows


def _starved(run_dir):
    model, optimizer, step = job()
    with attach(model, optimizer, run_dir, "timing"):
        for _ in range(4):
            time.sleep(0.1)
            step()
        # The device is still busy with this step when the probe closes.
        model.spend(4)
        step()
    return not torch.cuda.current_stream().query()


def test_an_idle_device_counts_as_data_and_closing_does_not_wait_for_a_busy_one(tmp_path):
    still_busy, rows = alone(_starved, tmp_path), rows_of(tmp_path)
    assert all(row["data_seconds"] > 0.09 for row in rows[1:4]), rows
    assert still_busy and rows[4]["step_seconds"] is None and rows[4]["device_bytes"], rows


def _captured(run_dir, probed):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    batch = torch.ones(4, 8, device=DEVICE)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    probe = probed and attach(model, optimizer, run_dir, "timing", stall_seconds=1)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(), step(), step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        step()
        # Long enough for each of the probe's threads to wake.
        time.sleep(2.5 * probed)
    for _ in range(3):
        graph.replay()
    step(), step(), step()
    weights = [weight.tolist() for weight in model.parameters()]
    if probe:
        probe.close()
    return weights


def test_a_step_can_be_captured_in_a_cuda_graph(tmp_path):
    assert alone(_captured, tmp_path, True) == alone(_captured, tmp_path, False)
    rows = rows_of(tmp_path)
    timed = [row["step"] for row in rows if row["backward_seconds"] is not None]
    assert len(rows) == 9 and timed == [0, 1, 2, 6, 7, 8], rows
    # A replay is a step whose phases cannot be told apart.
    assert all(row["step_seconds"] for row in rows[4:6]), rows


def _asserting(run_dir):
    model, optimizer, step = job()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        probe = attach(model, optimizer, run_dir, "timing")
        with pytest.raises(RuntimeError, match="assert") as raised, probe:
            for _ in range(3):
                step()
                torch.cuda.synchronize()
            model(tokens(DEVICE) + 100).backward()
            optimizer.step()
            torch.cuda.synchronize()
    return raised.traceback[-1].path.parts, [str(each.message) for each in warned]


def test_a_device_side_assert_reaches_the_job_from_its_own_call(tmp_path):
    raised_in, warned = alone(_asserting, tmp_path)
    rows = rows_of(tmp_path)
    assert raised_in[-1] not in ("clocks.py", "resources.py"), raised_in
    assert not [text for text in warned if "could not" in text], warned
    assert [row["step"] for row in rows][:3] == [0, 1, 2] and rows[1]["step_seconds"], rows


def _wrapped(run_dir, wrapper):
    from torch.distributed.fsdp import fully_shard

    from distprobe.probe.progress import timing

    dist.init_process_group("nccl", device_id=torch.device(DEVICE, 0))
    model, _, _ = job(0.02, 0.04)
    wrapped = torch.nn.parallel.DistributedDataParallel(model) if wrapper == "ddp" else model
    if wrapper == "fsdp2":
        fully_shard(model.head), fully_shard(model)
    optimizer, batch = SlowSGD(model), tokens(DEVICE)
    # One rank has nobody to wait for, so the probe would not look for waits.
    timing.LEAST_RANKS_TO_WAIT = 1
    with attach(wrapped, optimizer, run_dir, "timing"):
        for _ in range(8):
            loss = wrapped(batch)
            loss.backward()
            optimizer.step()
            dist.all_reduce(loss.detach())
        torch.cuda.synchronize()
    dist.destroy_process_group()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
def test_waits_on_nccl_are_set_apart_from_the_phases(tmp_path, wrapper):
    alone(_wrapped, tmp_path, wrapper)
    rows = rows_of(tmp_path)
    for row in rows[4:]:
        assert 0 < row["wait_seconds"] < 0.01, rows
        found = [row["forward_seconds"], row["backward_seconds"]]
        assert found == pytest.approx([0.02, 0.04], rel=0.25), rows
