"""The timing probe on the host's clock. The clock is faked, so that every time is exact."""

import re
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

from distprobe.probe.graph_capture import CAPTURE
from distprobe.probe.progress import clocks
from distprobe.probe.progress.resources import cgroup_room
from tests.probe.jobs import attach, shards
from tests.probe.progress.jobs import Slow, SlowSGD, tokens

TIMES = ("step", "data", "loader", "forward", "backward", "optimizer", "evaluation", "wait")


@pytest.fixture
def spend(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(clocks, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def spend(seconds):
        now[0] += seconds

    return spend


def times(row):
    return {name: row[f"{name}_seconds"] for name in TIMES}


def test_each_phase_gets_the_time_that_was_spent_in_it(tmp_path, spend):
    model = Slow(forward=4, backward=8, spend=spend)
    optimizer = SlowSGD(model, 32)
    loader = DataLoader(range(6), collate_fn=lambda _: spend(1) or tokens())
    with attach(model, optimizer, tmp_path, "timing"):
        for number, batch in enumerate(loader):
            spend(2)
            model(batch).backward()
            if number % 2:
                spend(16)
                optimizer.step()
            if number == 3:
                with torch.no_grad():
                    for _ in range(3):
                        model(tokens()), spend(64)
    first, second, third = shards(tmp_path)
    passes = {"forward": 8, "backward": 16, "optimizer": 48, "wait": 0}
    assert times(first) == dict.fromkeys(TIMES) | passes
    assert times(second) == {"step": 78, "data": 6, "loader": 2, "evaluation": 0, **passes}
    assert times(third) == {"step": 282, "data": 70, "loader": 2, "evaluation": 140, **passes}
    assert [(row["step"], row["samples"], row["tokens"]) for row in (first, second, third)] == [
        (step, 6, 30) for step in range(3)
    ]


def test_only_the_selected_steps_get_a_row_and_they_are_whole(tmp_path, spend):
    model = Slow(forward=2, spend=spend)
    optimizer = SlowSGD(model)
    with attach(model, optimizer, tmp_path, {"timing": {"steps": "2-:3"}}):
        for step in range(7):
            spend(step)
            model(tokens()).backward()
            optimizer.step()
    found = [(row["step"], row["data_seconds"], row["samples"]) for row in shards(tmp_path)]
    assert found == [(2, 2, 3), (5, 5, 3)]


@pytest.mark.slow
@pytest.mark.parametrize("compiled", ["model", "function"])
def test_a_compiled_forward_is_timed_if_a_hook_sees_it_and_else_null(tmp_path, spend, compiled):
    def backend(graph, _):
        return lambda *args: spend(4) or graph(*args)

    model = torch.nn.Sequential(torch.nn.Embedding(11, 4), torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    target = model if compiled == "model" else lambda x: model(x)
    run = torch.compile(target, backend=backend, fullgraph=True)
    with attach(run if compiled == "model" else model, optimizer, tmp_path, "timing"):
        for _ in range(3):
            spend(1)
            run(tokens()).sum().backward()
            optimizer.step()
    last = times(shards(tmp_path)[-1])
    expected = (1, 4) if compiled == "model" else (None, None)
    assert (last["step"], last["data"], last["forward"]) == (5, *expected)


def test_memory_and_kept_losses_are_counted(tmp_path):
    model, kept, resident = Slow(), [], []
    optimizer = SlowSGD(model)
    with attach(model, optimizer, tmp_path, "timing"):
        for _ in range(3):
            kept += [model(tokens()), torch.ones(10_000_000)]
            kept[-2].backward()
            optimizer.step()
            status = Path("/proc/self/status").read_text()
            resident.append(1024 * int(re.findall(r"RssAnon:\s*(\d+)", status)[0]))
    rows = shards(tmp_path)
    assert [row["host_bytes"] for row in rows] == pytest.approx(resident, abs=10e6)
    assert [row["live_losses"] for row in rows] == [1, 2, 3]
    assert 0 < rows[0]["host_free_bytes"] < psutil.virtual_memory().total
    assert rows[0]["device_bytes"] is None


def test_the_room_under_a_limit_on_a_parent_cgroup_counts_the_file_cache_as_free(tmp_path):
    for folder, limit in (("job", "1000"), ("job/step", "max")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "memory.max").write_text(f"{limit}\n")
        (tmp_path / folder / "memory.current").write_text("900\n")
        (tmp_path / folder / "memory.stat").write_text("anon 600\ninactive_file 250\n")
    assert cgroup_room("3:cpu:/other\n0::/job/step\n", tmp_path) == [350]


class FakeCuda:
    """Events of a device that has done the work up to `done`, with a count of all calls."""

    def __init__(self, monkeypatch):
        self.queued, self.done, self.n_calls, self.error = 0.0, -1.0, 0, None
        cuda = self

        class Event:
            def __init__(self, enable_timing):
                cuda.call()

            def record(self, stream):
                self.time = cuda.call(cuda.queued)

            def query(self):
                return cuda.call(self.time <= cuda.done)

            def elapsed_time(self, end):
                assert max(self.time, end.time) <= cuda.done
                return cuda.call(1000 * (end.time - self.time))

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: self.call("stream"))
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.call(False))
        timing = "distprobe.probe.progress.timing"
        monkeypatch.setattr(f"{timing}.device_columns", lambda _: self.call({"device_bytes": 7}))

    def call(self, result=None):
        self.n_calls += 1
        if self.error:
            raise RuntimeError(self.error)
        return result

    def spend(self, seconds):
        self.queued += seconds


def test_a_device_is_read_late_and_left_alone_in_a_capture_and_after_an_error(
    tmp_path, monkeypatch
):
    cuda = FakeCuda(monkeypatch)
    model = Slow(forward=1, backward=2, spend=cuda.spend)
    optimizer = SlowSGD(model)

    def step():
        model(tokens()).backward()
        optimizer.step()

    with attach(model, optimizer, tmp_path, "timing") as probe:
        probe._session().progress._timing._runs_on(torch.device("cuda"))
        step(), step(), step()
        cuda.done, before = cuda.queued, cuda.n_calls
        with monkeypatch.context() as capturing:
            capturing.setattr(CAPTURE, "graphs", {0})
            step()
        assert cuda.n_calls == before
        step(), step()
        cuda.done = cuda.queued
        step()
        cuda.error, before = "CUDA error: device-side assert triggered", cuda.n_calls
        with pytest.warns(UserWarning, match="device-side assert"):
            step(), step()
        assert cuda.n_calls == before + 1
    rows = shards(tmp_path)
    assert [row["backward_seconds"] for row in rows] == [2, 2, 2, 2, 2, None, None, None]
    assert [row["device_bytes"] for row in rows] == [7, 7, 7, 7, 7, 7, None, None]
