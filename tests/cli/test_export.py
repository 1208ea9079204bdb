"""`distprobe export`, read back by TensorBoard's own reader and by a strict JSON parser."""

import hashlib
import json
import sys

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from distprobe import open_run
from distprobe.analysis.export import events as events_module
from distprobe.cli import main
from tests.analysis.runs import row, sharded, write_run

VALUES = np.array([0.3, -1.5, 0.0, 1.25, 9.0, -0.4])


def export(run, form, output):
    return main(["export", str(run.root), "--format", form, "--output", str(output)])


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def run(tmp_path):
    rows = []
    for step in range(3):
        rows += sharded(VALUES * (step + 1), [2], step=step, name="a")
        rows += sharded(VALUES * (np.nan if step == 2 else 2), replicas=2, step=step, name="b")
        for rank in range(2):
            own = {"step": step, "rank": rank}
            rows.append(row(np.float64(step + rank), kind="logged", name="loss", **own))
            rows.append(row([1e300, -1e300], kind="activation", name="x", slot="0", **own))
    return write_run(tmp_path / "run", rows)


def read_events(folder):
    return EventAccumulator(str(folder), {"scalars": 0, "histograms": 0}).Reload()


def test_tensorboard_reads_whole_tensors_scalars_and_histograms(run, tmp_path, monkeypatch):
    monkeypatch.setattr(events_module, "_BATCH_ROWS", 5)
    assert export(run, "tensorboard", tmp_path / "out") == 0
    events = read_events(tmp_path / "out")
    norm = np.linalg.norm(VALUES)
    for tag, expected in {
        "logged/loss": [0.5, 1.5, 2.5],
        "grad.l2/a": [norm, 2 * norm, 3 * norm],
        "grad.l2/b": [2 * norm, 2 * norm, np.nan],
        "global/grad_norm": [5**0.5 * norm, 8**0.5 * norm, np.nan],
        "activation.rms/x [0]": [np.inf] * 3,
    }.items():
        assert [event.step for event in events.Scalars(tag)] == [0, 1, 2]
        np.testing.assert_allclose([event.value for event in events.Scalars(tag)], expected, 1e-6)
    assert [(e.step, e.value) for e in events.Scalars("grad.non_finite/b")] == [(2, 6)]
    histogram = events.Histograms("grad.log2_abs/a")[0].histogram_value
    counts, edges = np.histogram(np.log2(abs(VALUES[VALUES != 0])), np.arange(-2, 5))
    assert (histogram.bucket, histogram.bucket_limit) == (counts.tolist(), edges[1:].tolist())
    assert histogram.num == 5


def test_part_of_a_tensor_is_never_given_as_the_whole(tmp_path):
    rows = [*sharded(VALUES, [2], name="a")[:1], row(None, name="unused")]
    assert export(write_run(tmp_path / "run", rows), "tensorboard", tmp_path / "out") == 0
    tags = read_events(tmp_path / "out").Tags()["scalars"]
    assert len(tags) == 5
    assert all(tag.endswith(" (incomplete)") for tag in tags)


def test_the_gradients_pulse_gives_only_its_norm(tmp_path):
    rows = [row(VALUES, kind="pulse", name=name) for name in ("activation", "grad")]
    assert export(write_run(tmp_path / "run", rows), "tensorboard", tmp_path / "out") == 0
    tags = read_events(tmp_path / "out").Tags()["scalars"]
    assert [tag for tag in tags if tag.endswith("/grad")] == ["pulse.l2/grad"]
    assert "pulse.rms/activation" in tags


def test_json_is_strict_and_holds_the_summary(run, tmp_path):
    assert export(run, "json", tmp_path / "it's") == 0
    found = {
        name: json.loads(text, parse_constant=pytest.fail)
        for name, text in files(tmp_path / "it's").items()
    }
    summary = open_run(run.root).summary().drop_columns("sketch").to_pylist()
    sketches = [each.pop("sketch") for each in found["summary.json"]]
    assert found["summary.json"] == summary
    assert {"Infinity", "-Infinity"} & {x for sketch in sketches for x in sketch or ()}
    assert found["checkpoints.json"] == []
    (attempt,) = found["attempts.json"]["attempts"]
    assert [record["status"] for record in attempt["rank_records"]] == ["finished"] * 2


def test_a_second_export_replaces_the_first_and_leaves_other_files(run, tmp_path):
    out = tmp_path / "out"
    out.mkdir()
    (out / "mine.txt").write_text("mine")
    (out / "events.out.tfevents.1.distprobe").write_text("stale")
    # A receipt as version 1 wrote it.
    (out / ".distprobe-tensorboard.json").write_text(
        f'{{"format_version": 1, "run_id": "{run.run_id}", "files":'
        f' {{"events.out.tfevents.1.distprobe": "{hashlib.sha256(b"stale").hexdigest()}"}}}}'
    )
    for _ in range(2):
        assert export(run, "tensorboard", out) == 0
    assert len(list(out.glob("events*"))) == 1
    assert len(read_events(out).Scalars("logged/loss")) == 3
    assert (out / "mine.txt").read_text() == "mine"


@pytest.mark.parametrize("case", ["foreign", "edited", "another run's"])
def test_it_replaces_no_file_that_is_not_its_own(run, tmp_path, capsys, case):
    out = tmp_path / "out"
    out.mkdir()
    if case == "edited":
        export(run, "json", out)
    if case == "another run's":
        export(write_run(tmp_path / "other", [row(VALUES)]), "json", out)
    else:
        (out / "summary.json").write_text("mine")
    before = files(out)
    assert export(run, "json", out) == 2
    assert "--output" in capsys.readouterr().err
    assert files(out) == before
    assert len(list(out.iterdir())) == len(before)


def test_bad_usage_is_one_message_and_writes_nothing(run, tmp_path, capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, events_module.__name__)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    for form, output, message in [
        ("tensorbord", tmp_path / "out", "did you mean 'tensorboard'?"),
        ("tensorboard", tmp_path / "out", "pip install tensorboard"),
        ("json", run.root / "run.json", "takes a folder"),
        ("json", run.shards / "out", "part of the run's shards"),
    ]:
        assert export(run, form, output) == 2
        assert message in capsys.readouterr().err
        assert not output.is_dir()


def test_a_long_run_is_thinned_but_keeps_its_spike_its_nan_and_its_sparse_rows(tmp_path, capsys):
    losses = dict.fromkeys(range(100), 2.0) | {37: 9.0, 63: np.nan}
    rows = [row(np.float64(x), kind="logged", name="loss", step=step) for step, x in losses.items()]
    run = write_run(tmp_path / "run", rows + [row(VALUES, step=step) for step in (1, 2, 55)])
    words = ["export", str(run.root), "--output", str(tmp_path / "out"), "--max-steps", "10"]
    assert main([*words, "--format", "tensorboard"]) == 0
    assert "thinned to about 10 steps" in capsys.readouterr().out
    events = read_events(tmp_path / "out")
    steps = [event.step for event in events.Scalars("logged/loss")]
    assert steps == sorted([*range(0, 100, 10), 37, 63, 99])
    assert [event.step for event in events.Scalars("grad.l2/w")] == [1, 2, 55]
    assert main([*words, "--format", "json"]) == 2
    assert "--max-steps is for tensorboard" in capsys.readouterr().err
