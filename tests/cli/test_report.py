"""`distprobe report`: where it writes, and what it refuses."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from datetime import datetime, timezone

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distprobe.analysis.diagnose import diagnose
from distprobe.analysis.reader import read_run
from distprobe.cli import main
from distprobe.format.attempts import RankRecord, write_rank
from distprobe.format.schema import CHECKPOINTS
from distprobe.format.version import footer
from tests.analysis.runs import row, write_run


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", [row(np.arange(4.0) + step, step=step) for step in range(3)])


def words(path, section):
    found = re.search(f'<section id="{section}".*?</section>', path.read_text("utf-8"), re.DOTALL)
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", found[0])).split())


def test_it_replaces_its_own_report_and_an_empty_file(folder, tmp_path):
    output = tmp_path / "out.html"
    output.touch()
    for _ in range(2):
        assert main(["report", str(folder.root), "--output", str(output)]) == 0
    assert "0-2" in words(output, "coverage")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.html", "run"]


@pytest.mark.parametrize("name", ["notes.html", "run/run.json", "run/summary.parquet"])
def test_it_replaces_no_other_file(folder, tmp_path, capsys, name):
    (tmp_path / "notes.html").write_text("<!doctype html><p>mine")
    main(["merge", str(folder.root)])
    before = (tmp_path / name).read_bytes()
    assert main(["report", str(folder.root), "--output", str(tmp_path / name)]) == 2
    assert "choose another --output" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_it_puts_no_file_among_the_shards(folder):
    assert main(["report", str(folder.root), "--output", str(folder.shards / "r.html")]) == 2
    assert not (folder.shards / "r.html").exists()


def test_a_read_only_run_is_reported_in_the_working_folder(folder, tmp_path, monkeypatch):
    # Root may write anywhere, so a mode bit would not do.
    monkeypatch.setattr(os, "access", lambda path, mode: path != folder.root)
    monkeypatch.chdir(tmp_path)
    before = sorted(folder.root.iterdir())
    assert main(["report", "run"]) == 0
    assert (tmp_path / "run-report.html").exists()
    assert sorted(folder.root.iterdir()) == before


def test_runs_with_nothing_in_common_still_get_a_report(folder, tmp_path, capsys):
    other = write_run(tmp_path / "other" / "run", [row([1.0], step=9)])
    assert main(["report", str(folder.root), "--against", str(other.root)]) == 0
    assert "no step in common" in capsys.readouterr().out
    assert "Against other/run" in words(folder.root / "report.html", "parting")
    assert main(["report", str(folder.root), "--against", str(tmp_path / "absent")]) == 2


def test_a_diagnosis_that_fails_is_not_shown_as_a_sound_run(folder, monkeypatch):
    monkeypatch.setattr(
        "distprobe.cli.commands.report.diagnose",
        lambda run: run.sql("SELECT error('out of memory')"),
    )
    assert main(["report", str(folder.root)]) == 0
    shown = words(folder.root / "report.html", "findings")
    assert shown.startswith("Findings Not diagnosed:") and shown.endswith("out of memory")


def test_a_job_that_ended_with_no_rows_says_why(folder):
    for shard in folder.shards.rglob("*.parquet"):
        shard.unlink()
    write_rank(folder, RankRecord(0, 0, status="finished"))
    why = diagnose(read_run(folder.root)).nothing_captured
    assert main(["report", str(folder.root)]) == 0
    assert f"Nothing was captured: {why}" in words(folder.root / "report.html", "findings")


def test_it_lists_checkpoints_and_config_from_the_summary_alone(tmp_path):
    saves = [row([1.0], kind="saved_param", slot=f"c{step}", step=step) for step in range(4)]
    folder = write_run(tmp_path, [*saves, row([1.0], rank=1)])
    record = folder.attempt(0) / "attempt.json"
    config = {"train": {"lr": float("nan")}}
    record.write_text(json.dumps({**json.loads(record.read_text()), "config": config}))
    file = {"file": "model.pt", "file_sha256": "0" * 64}
    checked = [
        {"checkpoint": "c0", "step": 0, "tensor": "w", "matches_live": True},
        {"checkpoint": "c1", "step": 1, "tensor": "<w>", "matches_live": False},
        {"checkpoint": "c2", "step": 2, "unmatched": "damaged (truncated): short"},
    ]
    checked[0]["checked_at"] = datetime(2026, 1, 2, 3, 4, tzinfo=timezone.utc)
    schema = CHECKPOINTS.with_metadata(footer(folder.run_id))
    table = pa.Table.from_pylist([{"attempt": 0, **file, **each} for each in checked], schema)
    pq.write_table(table, folder.checkpoint_table)
    main(["show", str(tmp_path)])
    shutil.rmtree(folder.shards)
    assert main(["report", str(tmp_path)]) == 0
    listed = words(tmp_path / "report.html", "checkpoints")
    when = "checked 2026-01-02 03:04 UTC"
    assert f"c0 0 0 1 ✓ matches {when} c1 0 1 1 ✗ differs in 1 tensor: <w> c2" in listed
    assert "c2 0 2 0 ✗ damaged" in listed
    assert listed.endswith("reads them: c3")
    assert "train.lr NaN" in words(tmp_path / "report.html", "config")


def test_report_and_export_do_not_import_torch(folder, tmp_path):
    code = (
        "import sys; from distprobe.cli import main; run, out = sys.argv[1:];"
        "assert main(['report', run, '--against', run]) == 0;"
        "assert main(['export', run, '--format', 'tensorboard', '--output', out]) == 0;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, folder.root, tmp_path / "events"], check=True)
