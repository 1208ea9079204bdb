"""The real hooks, recorder and writer on a stand-in for a GPU that is late, stuck or broken."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import distprobe
from distprobe import DistprobeWarning
from distprobe.probe.output import copies, writer
from distprobe.stats import transfer
from harness.cuda_stand_in import StandIn, on_host
from tests.probe.jobs import Toy, assert_describes, attach, batch, shards, train


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(writer, "_TICK", 0.02)
    monkeypatch.setattr(writer, "_LAST_PATIENCE", 0.05)
    with StandIn() as device:
        yield device
    assert not device.violations, device.violations[0]


def job(**keys):
    model = Toy(depth=1)
    return model, torch.optim.SGD(model.parameters(), **{"lr": 0.1, **keys})


def flushed(probe):
    """Have the writer's thread write what it can, as it does every few seconds."""
    own = probe._session().output.writer
    own.pause(None)
    assert own._saved.wait(60)


def describes(row, tensor):
    assert_describes(row, on_host(tensor.clone()))


def gradients(model):
    return {name: p.grad.clone() for name, p in model.named_parameters()}


def test_the_stand_in_notices_a_wait_in_a_hook(gpu, tmp_path):
    model, optimizer = job()
    with attach(model, optimizer, tmp_path, "grads", stop_on_nan=True):
        train(model, optimizer, steps=1)
        gpu.keep_up()
    assert ["waits for the device" in text for text in gpu.violations] == [True]
    gpu.violations.clear()


@pytest.mark.parametrize("keys", [{}, {"flight": 4}], ids=["health", "flight"])
def test_no_hook_waits_and_late_rows_are_right(gpu, tmp_path, keys):
    model, optimizer = job(lr=torch.tensor(0.125), momentum=0.5)
    scaler, expected = torch.amp.GradScaler("cpu", init_scale=64, growth_interval=1), []
    with attach(model, optimizer, tmp_path, "health", **keys) as probe:
        for step in range(2):
            loss = model(batch(step)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            expected.append((loss.detach(), gradients(model)))
            optimizer.zero_grad()
            flushed(probe)
        assert not any(row["numel"] for row in shards(tmp_path))
        gpu.keep_up()
        probe._session().rows.flush(release=True)
    for step, (loss, grads) in enumerate(expected):
        describes(shards(tmp_path, step=step, name="loss")[0], loss)
        for kind in ("grad", "unclipped_grad"):
            rows = shards(tmp_path, step=step, kind=kind)
            assert len(rows) == len(grads)
            for row in rows:
                describes(row, grads[row["name"]])
                assert (row["loss_scale"], row["lr"]) == (64 << step, 0.125)


def test_the_pulse_takes_four_launches_a_step_and_waits_for_nothing(gpu, tmp_path):
    model = Toy(depth=4)
    optimizer = torch.optim.SGD(model.parameters(), lr=torch.tensor(2.0**-10))
    scaler, norms = torch.amp.GradScaler("cpu", init_scale=64), []
    with attach(model, optimizer, tmp_path, "pulse") as probe:
        for step in range(3):
            if step == 1:
                # Tensors wait only once the device has told how the first step treated them.
                gpu.run()
            before = gpu.n_launches
            scaler.scale(model(batch(step)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            norms.append(torch.cat([g.flatten() for g in gradients(model).values()]).norm().item())
            optimizer.zero_grad()
        # The outputs, the first output's gradient, the weights' gradients and the loss.
        assert gpu.n_launches - before == 4
        flushed(probe)
        gpu.keep_up()
    rows = shards(tmp_path, kind="pulse", name="unclipped_grad")
    assert [row["l2"] for row in rows] == pytest.approx(norms, rel=1e-5)
    assert {(row["loss_scale"], row["lr"]) for row in rows} == {(64, 2.0**-10)}


@pytest.mark.parametrize("hook", ["register_hook", "register_post_accumulate_grad_hook"])
def test_local_gradients_share_launches_and_are_read_before_the_job_reduces_them(
    gpu, tmp_path, hook
):
    def reduce(tensor):
        # Like a collective, a write to `.data` leaves the version counter as it was.
        (tensor if hook == "register_hook" else tensor.grad).data.mul_(3)

    model, optimizer = job(lr=0.0)
    model(batch(0)).square().mean().backward()
    expected = gradients(model)
    with attach(model, optimizer, tmp_path, ["local_grads", "activation_grads"]):
        for step in range(3):
            if step == 1:
                gpu.run()
            optimizer.zero_grad()
            before, loss = gpu.n_launches, model(batch(0)).square().mean()
            if step == 2:
                getattr(model.head.weight, hook)(reduce)
            loss.backward()
            launches = gpu.n_launches - before
            optimizer.step()
        gpu.keep_up()
    assert launches < len(expected)
    # The first step reads each at once.
    order = [[row["name"] for row in shards(tmp_path, step=step)] for step in (0, 2)]
    assert order[0] == order[1]
    for row in shards(tmp_path, kind="local_grad"):
        describes(row, expected[row["name"]])


def test_a_copy_is_not_read_until_all_of_it_has_arrived(gpu):
    pending = transfer.to_host(torch.arange(6, dtype=torch.float64))
    gpu.run(at_most=1)
    assert not pending.ready()
    gpu.run()
    assert pending.read().tolist() == [0, 1, 2, 3, 4, 5]


def test_pinned_memory_is_reused_but_never_under_a_copy_in_flight(gpu, monkeypatch):
    monkeypatch.setattr(transfer, "SLAB_WORDS", 32)
    with gpu.stream("slow"):
        late = transfer.to_host(torch.full((10,), -1.0, dtype=torch.float64))
    sent = []
    for n in range(100):
        sent.append(transfer.to_host(torch.full((10,), n, dtype=torch.float64)))
        gpu.run("default")
    gpu.run("slow")
    assert [each.read().tolist() for each in (late, *sent)] == [[n] * 10 for n in range(-1, 100)]
    assert gpu.pinned_bytes <= 3 * 8 * (32 + 8)


def test_rows_before_a_stuck_collective_are_written_and_the_rest_when_it_ends(gpu, tmp_path):
    model, optimizer = job()
    with attach(model, optimizer, tmp_path, ["activations", "grads"], include="*") as probe:
        loss = model(batch(0)).square().mean()
        gpu.hang()
        loss.backward()
        optimizer.step()
        train(model, optimizer, steps=1, first=1)
        with gpu.stream("side"):
            probe.log("aside", torch.ones(3))
        gpu.run()
        flushed(probe)
        during = shards(tmp_path)
        gpu.recover()
        gpu.keep_up()
    rows = shards(tmp_path)
    early = [r for r in rows if (r["step"], r["kind"]) == (0, "activation") or r["name"] == "aside"]
    assert during == early and len(early) > 3
    for step in (0, 1):
        assert len(shards(tmp_path, kind="grad", step=step)) == len(list(model.parameters()))


def test_a_launch_that_blocks_does_not_stop_the_writer(gpu, tmp_path):
    model, optimizer = job()
    seen = []

    def queue_is_full():
        gpu.run()
        flushed(probe)
        seen.append({row["kind"] for row in shards(tmp_path)})

    with attach(model, optimizer, tmp_path, ["activations", "grads"]) as probe:
        model(batch(0)).square().mean().backward()
        gpu.on_launch = queue_is_full
        optimizer.step()
        gpu.on_launch = lambda: None
        gpu.keep_up()
    assert seen[0] == {"activation"}


def test_a_cuda_error_loses_no_row_that_had_reached_the_host(gpu, tmp_path):
    model, optimizer = job()
    with warnings.catch_warnings(record=True) as caught, pytest.raises(RuntimeError, match="job"):
        warnings.simplefilter("always")
        with attach(model, optimizer, tmp_path, ["activations", "grads"], on_error="warn"):
            train(model, optimizer, steps=1)
            loss = model(batch(1)).square().mean()
            gpu.run()
            loss.backward()
            optimizer.step()
            gpu.fail()
            model(batch(2))
            raise RuntimeError("the job notices")
    assert {(row["step"], row["kind"]) for row in shards(tmp_path)} == {
        *((0, "activation"), (0, "grad"), (1, "activation"))
    }
    assert any("rows were dropped" in str(warning.message) for warning in caught)


def test_whole_tensors_come_in_chunks_whatever_their_strides(gpu, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "CHUNK", 7)
    model, optimizer = job()
    model.stem.weight.data = model.stem.weight.data.T.contiguous().T
    model.layers[0].up.weight.data = model.layers[0].up.weight.data.T.contiguous().T
    with attach(model, optimizer, tmp_path, {"grads": {"tensors": True, "directions": True}}):
        model(batch(0)).square().mean().backward()
        optimizer.step()
        expected = gradients(model)
        optimizer.zero_grad(set_to_none=False)
        gpu.keep_up()
    run = distprobe.open_run(tmp_path)
    for name, gradient in expected.items():
        np.testing.assert_array_equal(run.tensor(name, step=0, kind="grad"), gradient)
        signs = run.tensor(name, step=0, kind="grad", directions=True)
        np.testing.assert_array_equal(signs, gradient > 0)


def test_updates_take_turns_within_the_device_budget(gpu, tmp_path):
    model = nn.Sequential(*(nn.Linear(5, 5, bias=False) for _ in range(4)), nn.Linear(5, 20, False))
    optimizer, changes = torch.optim.SGD(model.parameters(), lr=0.1), []
    said = pytest.warns(DistprobeWarning, match=r"one captured step in 2 and leaves out 4\.weight")
    with said, attach(model, optimizer, tmp_path, "updates", device_budget=250):
        for step in range(4):
            before = copy.deepcopy(model.state_dict())
            train(model, optimizer, steps=1, first=step)
            changes.append({k: v - before[k] for k, v in model.state_dict().items()})
        gpu.keep_up()
    rows = shards(tmp_path)
    turns = [(0, "0"), (0, "1"), (1, "2"), (1, "3"), (2, "0"), (2, "1"), (3, "2"), (3, "3")]
    assert [(row["step"], row["name"][0]) for row in rows] == turns
    for row in rows:
        describes(row, changes[row["step"]][row["name"]])


def test_the_reference_probe_skips_what_the_device_budget_cannot_hold(gpu, tmp_path):
    model, optimizer = job()
    said = pytest.warns(DistprobeWarning, match="too much device memory: device_budget is 100 ")
    with said, attach(model, optimizer, tmp_path, "reference", device_budget=100, include="stem"):
        train(model, optimizer, steps=1)
        gpu.keep_up()
    assert shards(tmp_path) == []


def _capture(gpu, probe, model, optimizer, then=lambda: None):
    """A graph whose replays do, in the same memory and with no hook, what was captured."""
    twin, graph = copy.deepcopy(model), torch.cuda.CUDAGraph()
    graph.capture_begin()
    flushed(probe)
    loss = model(batch(0)).square().mean()
    loss.backward()
    grads = [p.grad for p in model.parameters()]
    if optimizer is not None:
        optimizer.step()
    then()
    graph.capture_end()
    expected = []

    def work():
        twin.load_state_dict(model.state_dict())
        new_loss = twin(batch(len(expected) + 5)).square().mean()
        loss.data.copy_(new_loss.detach())
        new = torch.autograd.grad(new_loss, list(twin.parameters()))
        step = {("logged", "loss"): new_loss.detach()}
        for (name, weight), static, gradient in zip(
            model.named_parameters(), grads, new, strict=True
        ):
            static.copy_(gradient)
            before, after = weight.detach().clone(), weight.detach().add(gradient, alpha=-0.1)
            step |= {("param", name): before, ("grad", name): gradient}
            step["update", name] = after - before
            if optimizer is not None:
                weight.data.copy_(after)
        expected.append(step)

    graph.work = work
    return graph, expected


@pytest.mark.parametrize("whole_step", [True, False])
def test_a_capture_is_left_alone_and_its_replays_are_read(gpu, tmp_path, whole_step):
    model, optimizer = job()
    with attach(model, optimizer, tmp_path, "health") as probe:
        train(model, optimizer, steps=1)
        with pytest.warns(DistprobeWarning, match="graph: unclipped_grads, local_grads, activ"):
            graph, expected = _capture(gpu, probe, model, optimizer if whole_step else None)
        for _ in range(2):
            graph.replay()
            if not whole_step:
                optimizer.step()
        gpu.keep_up()
    for step, tensors in enumerate(expected, start=1):
        rows = shards(tmp_path, step=step) + shards(tmp_path, step=step, kind="logged")
        rows = [row for row in rows if row["kind"] != "timing"]
        assert sorted((row["kind"], row["name"]) for row in rows) == sorted(tensors)
        for row in rows:
            describes(row, tensors[row["kind"], row["name"]])
    assert shards(tmp_path, step=3) == []


def test_gradients_that_a_graph_clears_are_not_taken_for_zeros(gpu, tmp_path):
    model, optimizer = job()
    with attach(model, optimizer, tmp_path, ["grads", "params"]) as probe:
        train(model, optimizer, steps=1)
        graph, _ = _capture(gpu, probe, model, optimizer, lambda: optimizer.zero_grad(False))
        with pytest.warns(DistprobeWarning, match="no longer holds them"):
            graph.replay()
        gpu.keep_up()
    assert {row["kind"] for row in shards(tmp_path, step=1)} == {"param"}


def test_make_graphed_callables_sees_the_jobs_hooks_and_none_of_ours(tmp_path):
    model, optimizer = job()
    with attach(model, optimizer, tmp_path, "health"):
        # With no GPU it gets no further than the first use of CUDA, which follows that check.
        with pytest.raises((AssertionError, RuntimeError), match=r"(?i)cuda|dummy") as refusal:
            torch.cuda.make_graphed_callables(model, (batch(0),))
        assert "hooks" not in str(refusal.value)
        model.register_forward_hook(lambda *_: None)
        with pytest.raises(AssertionError, match="must not have hooks"):
            torch.cuda.make_graphed_callables(model, (batch(0),))
