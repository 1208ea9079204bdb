"""The `monitor` preset: its pulse, its schedule, its events, and the job's line about a NaN."""

import sys

import numpy as np
import pytest
import torch
import torch.distributed as dist

import distprobe
from distprobe.analysis.database import read_sql
from distprobe.format.selection import parse_selections
from distprobe.format.steering import steered
from distprobe.probe.output import events
from tests.probe.jobs import Toy, attach, batch, shards, whole
from tests.ranks import run_ranks


def run_job(
    run_dir,
    steps,
    wrap=lambda m: m,
    rank=0,
    faults=None,
    first=0,
    scaler=None,
    root_at=None,
    **keys,
):
    """Returns each step's gradient norm before clipping, in float64.

    `faults` has, by step, the factor by which layers.1's output goes wrong. At step `root_at` it
    gains the root of 0, which leaves its value alone and has an infinite derivative.
    """
    inner, norms = Toy(depth=3), []
    inner.layers[1].register_forward_hook(lambda _, __, y: y * (faults or {}).get(step, 1))
    inner.layers[1].register_forward_hook(
        lambda _, __, y: y + (y * 0).sqrt() if step == root_at else y
    )
    model = wrap(inner)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    keys = {"probes": "monitor", "start_step": first, **keys}
    with attach(model, optimizer, run_dir, **keys):
        for step in range(first, first + steps):
            for part in range(2):
                scaler.scale(model(batch(2 * step + part, rank)).square().mean()).backward()
            scaler.unscale_(optimizer)
            squares = [whole(p.grad).double().square().sum() for p in model.parameters()]
            norms.append(float(sum(squares)) ** 0.5)
            for parameter in model.parameters():
                parameter.grad.mul_(0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return norms


def norms_of(run_dir):
    rows = distprobe.open_run(run_dir).sql(read_sql("grad_norm")).to_pylist()
    rows = [row for row in rows if row["kind"] == "unclipped_grad"]
    assert {row["caveat"] for row in rows} == {""}
    return [row["norm"] for row in rows]


def steps_of(run_dir, kind, **filters):
    return sorted({row["step"] for row in shards(run_dir, kind=kind, **filters)})


def test_an_ordinary_step_has_a_pulse_and_health_comes_by_the_schedule(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    norms = run_job(tmp_path, 26, first=30, scaler=scaler)
    assert norms_of(tmp_path) == pytest.approx(norms, rel=1e-6)
    for kind in ("activation", "unclipped_grad", "update", "optimizer_state"):
        assert steps_of(tmp_path, kind) == [*range(30, 40), *range(50, 54)]
    rows = {(row["kind"], row["name"]): row for row in shards(tmp_path, step=45)}
    pulse = {("pulse", name) for name in ("activation", "activation_grad", "unclipped_grad")}
    assert rows.keys() == {*pulse, ("timing", "step")}
    assert rows["pulse", "activation"]["numel"] == 2 * 3 * 4 * 8 * 6
    gradients = rows["pulse", "unclipped_grad"]
    assert (gradients["lr"], gradients["loss_scale"]) == (1e-3, 8)
    assert steps_of(tmp_path, "logged", name="loss") == list(range(30, 56))
    diagnosis = distprobe.open_run(tmp_path).diagnose()
    assert (diagnosis.findings, diagnosis.failed) == ((), ())


def test_the_rows_of_an_event_are_those_that_the_probes_would_have_written(tmp_path):
    run_job(tmp_path / "pulse", 30, faults={25: 100.0}, probes="pulse")
    run_job(tmp_path / "all", 30, faults={25: 100.0}, probes=["activations", "unclipped_grads"])
    same = ("step", "name", "call", "dtype", "shape", "layout", "lr", "fingerprint", "max", "numel")
    for kind in ("activation", "unclipped_grad"):
        found, expected = (
            sorted(shards(tmp_path / run, kind=kind), key=lambda r: [r[key] for key in same[:3]])
            for run in ("pulse", "all")
        )
        expected = [row for row in expected if 5 <= row["step"] <= 27]
        assert [[r[key] for key in same] for r in found] == [
            [r[key] for key in same] for r in expected
        ]
        np.testing.assert_allclose([r["l2"] for r in found], [r["l2"] for r in expected], 1e-6)


@pytest.mark.parametrize(("since", "traced"), [(0, True), (3, True), (0, False)])
def test_an_output_that_the_job_changes_in_place_is_never_read_changed(
    tmp_path, recwarn, since, traced
):
    model, sums = Toy(), [0.0] * 6

    def add_up(module, args, output):
        sums[step] += output.double().sum().item()

    def double(module, args):
        if step >= since:
            (args[0] if traced else args[0].data).mul_(2)

    for block in model.layers:
        block.register_forward_hook(add_up)
    model.head.register_forward_pre_hook(double)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with attach(model, optimizer, tmp_path, "pulse"):
        for step in range(6):
            model(batch(step)).square().mean().backward()
            optimizer.step()
    rows = shards(tmp_path, kind="pulse", name="activation")
    lost = [since] if since else []
    assert {row["step"]: row["mean"] * row["numel"] for row in rows} == pytest.approx(
        {step: total for step, total in enumerate(sums) if step not in lost}
    )
    assert sum("read at once" in str(warning.message) for warning in recwarn) == len(lost)


@pytest.mark.parametrize("frozen", [False, True])
def test_the_pulse_has_the_unscaled_gradient_at_the_first_block_that_trains(tmp_path, frozen):
    model, norms = Toy(depth=3), []
    for module in list(model.children())[:1] + list(model.layers)[:1]:
        module.requires_grad_(not frozen)

    def watch(module, args, output):
        output.register_hook(lambda gradient: norms.append(gradient.double().norm().item() / 8))

    model.layers[int(frozen)].register_forward_hook(watch)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    with attach(model, optimizer, tmp_path, "pulse"):
        for step in range(3):
            scaler.scale(model(batch(step)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
    rows = shards(tmp_path, kind="pulse", name="activation_grad")
    assert [row["l2"] for row in rows] == pytest.approx(norms, rel=1e-6)


def test_an_events_rows_keep_their_order_among_those_of_other_probes(tmp_path):
    run_job(tmp_path, 2, faults={1: np.nan}, probes=["pulse", "inputs"])
    rows = sorted(shards(tmp_path, step=1), key=lambda row: row["seq"])
    kinds = [row["kind"] for row in rows if row["kind"] in ("input", "activation")]
    assert kinds == ["input", *["activation"] * 3] * 2


def test_frequent_spikes_are_rationed_and_a_nan_is_not(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(events, "BURST", 1)
    monkeypatch.setattr(events, "BEFORE", 4)
    run_job(tmp_path, 31, faults={10: 50.0, 20: 50.0, 30: np.nan}, probes="pulse")
    assert steps_of(tmp_path, "activation") == [*range(6, 13), *range(26, 31)]
    assert "spikes come so often" in (tmp_path / "attempts/0000/rank-00000.json").read_text()
    assert (
        capsys.readouterr().err.count("step 30, rank 0: first NaN in the output of layers.1") == 1
    )


def test_a_loss_scalers_overflow_is_no_event_and_gets_no_line(tmp_path, capsys):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-60)
    norms = run_job(tmp_path, 12, scaler=scaler, probes=["pulse", "grads"], faults={0: 100.0})
    assert not np.isfinite(norms[0]) and np.isfinite(norms[-1])
    assert steps_of(tmp_path, "activation") == []
    assert "distprobe:" not in capsys.readouterr().err


def test_steps_replace_the_schedule_and_leave_the_pulse_on_every_step_and_rank():
    def plans(selections):
        return {s.probe: (str(s.steps), str(s.ranks), s.takes_step(71, 70)) for s in selections}

    chosen = plans(parse_selections("monitor", {"steps": "0-:7", "ranks": 1}))
    assert (chosen["grads"], chosen["pulse"]) == (("0-:7", "1", False), ("all", "all", True))
    before = parse_selections("grads", {})
    after, _ = steered(before, {}, {"probe": "monitor"})
    assert plans(after) == plans(parse_selections("monitor", {}))
    assert plans(steered(after, {}, {"exclude": "head"})[0]) == plans(after)


def _on_ranks(root):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    def hybrid(model):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "shards"))
        for module in (*model.layers, model):
            fully_shard(module, mesh=mesh)
        return model

    # Ranks inherit the stderr of the server that forks them, so capfd may not see it.
    sys.stderr = (root / "stderr").open("a", buffering=1)
    rank, ddp = dist.get_rank(), torch.nn.parallel.DistributedDataParallel
    # Small enough to leave the reduced gradients as they were, so that no other rank notices.
    spike = {18: 1e-3} if rank == 2 else {}
    return {
        "spike": run_job(root / "spike", 20, hybrid, rank, spike),
        "nan": run_job(root / "nan", 20, ddp, rank, {17: np.nan} if rank == 3 else {}),
        "backward": run_job(root / "backward", 20, ddp, rank, root_at=16 if rank == 1 else None),
    }


def test_an_event_on_one_rank_is_placed_and_the_norm_is_exact(tmp_path):
    norms = run_ranks(_on_ranks, 4, tmp_path)[0]
    for name, expected in norms.items():
        assert norms_of(tmp_path / name) == pytest.approx(expected, rel=1e-6, nan_ok=True)
    assert {row["rank"] for row in shards(tmp_path / "spike", step=18, kind="activation")} == {2}
    for name, rule, step, rank in (("spike", "spike", 18, 2), ("nan", "non_finite", 17, 3)):
        (found,) = distprobe.open_run(tmp_path / name).diagnose().findings
        assert (found.rule, found.step, found.ranks, found.name) == (
            rule,
            step,
            (rank,),
            "layers.1",
        )
    (found,) = distprobe.open_run(tmp_path / "backward").diagnose().findings
    assert (found.rule, found.step, found.ranks) == ("non_finite", 16, (1,))
    assert found.name.startswith("layers.1.")
    said = (tmp_path / "stderr").read_text().splitlines()
    lines = [line for line in said if "first NaN" in line and line.endswith("/nan")]
    assert len(lines) <= 2
    assert any("step 17, rank 3: first NaN in the output of layers.1;" in line for line in lines)
