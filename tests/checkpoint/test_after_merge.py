"""What the commands say of a checkpoint that is damaged before a merge, or changed after it."""

import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from distprobe import attach, open_run
from distprobe.cli import main
from distprobe.format import checked_files
from distprobe.format.version import footer
from tests.checkpoint.files import flip_bit, run_json, save

pytestmark = pytest.mark.slow


@pytest.fixture
def job(tmp_path):
    """A run that saved into itself, with the model and the optimizer's first moment."""
    torch.manual_seed(0)
    run, model = tmp_path / "run", torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 3))
    optimizer = torch.optim.Adam(model.parameters())
    with attach(model, optimizer, probes="grads", run_dir=run, merge=False) as probe:
        model(torch.randn(4)).square().sum().backward()
        optimizer.step()
        save("sharded", model.state_dict(), run / "ckpt")
        torch.save(optimizer.state_dict(), run / "ckpt/optimizer.pt")
        probe.checkpoint(run / "ckpt")
    assert main(["merge", str(run)]) == 0
    return run, model, optimizer.state[model[0].weight]["exp_avg"]


def n_matching(run):
    return len(open_run(run).checkpoints(matches_live=True))


def test_damaged_optimizer_state_fails_the_merge_and_the_manifest(job, capsys):
    run, _, moment = job
    flip_bit(run / "ckpt", moment)
    assert main(["merge", str(run)]) == 1
    assert "state.0.exp_avg fails the CRC-32" in " ".join(capsys.readouterr().out.split())
    assert n_matching(run) == 4
    status, manifest = run_json(capsys, "manifest", run / "ckpt")
    (problem,) = manifest["checkpoints"][0]["problems"]
    assert (status, problem["problem"], problem["tensor"]) == (1, "corrupt", "state.0.exp_avg")


def test_no_command_shows_a_match_for_a_file_that_changed_after_the_merge(job, capsys, tmp_path):
    run, model, _ = job
    assert n_matching(run) == 4
    times = {file: file.stat() for file in (run / "ckpt").iterdir()}
    file = flip_bit(run / "ckpt", model[1].bias)
    os.utime(file, ns=(times[file].st_atime_ns, times[file].st_mtime_ns))
    reason = f"{file.name} changed after the merge"
    rows = open_run(run).checkpoints(tensor="1.bias").to_pylist()
    assert [(row["matches_live"], row["unmatched"]) for row in rows] == [(None, reason)]
    capsys.readouterr()
    main(["show", str(run)])
    assert reason in " ".join(capsys.readouterr().out.split())
    main(["diagnose", str(run)])
    assert "1 checkpoint unchecked" in "".join(capsys.readouterr())
    main(["report", str(run), "--output", str(tmp_path / "report.html")])
    assert reason in (tmp_path / "report.html").read_text()
    main(["export", str(run), "--format", "json", "--output", str(tmp_path / "out")])
    exported = json.loads((tmp_path / "out/checkpoints.json").read_text())
    assert {row["matches_live"] for row in exported} == {None}
    assert (main(["merge", str(run)]), n_matching(run)) == (1, 3)


def test_a_copied_run_still_matches_unless_it_is_too_large_to_hash_again(job, monkeypatch):
    copy = shutil.copytree(job[0], job[0].with_name("copy"), copy_function=shutil.copyfile)
    assert n_matching(copy) == 4
    monkeypatch.setattr(checked_files, "MAX_REHASHED", 10)
    assert (n_matching(job[0]), n_matching(copy)) == (4, 0)


def test_a_lost_shard_ends_the_match_and_a_deleted_checkpoint_keeps_it(job):
    (job[0] / "ckpt/model-00002-of-00002.safetensors").unlink()
    assert n_matching(job[0]) == 0
    shutil.rmtree(job[0] / "ckpt")
    assert n_matching(job[0]) == 4


def test_a_table_without_a_list_of_files_is_held_to_its_rows(job):
    run, model, _ = job
    table = pq.read_table(run / "checkpoints.parquet")
    run_id = json.loads((run / "run.json").read_text())["run_id"]
    pq.write_table(table.replace_schema_metadata(footer(run_id)), run / "checkpoints.parquet")
    assert n_matching(run) == 4
    flip_bit(run / "ckpt", model[0].bias)
    assert n_matching(run) == 0


def test_an_old_table_whose_matching_row_names_no_file_still_opens(tmp_path):
    rows = [
        {"checkpoint": "c", "file": file, "file_sha256": digest, "matches_live": True}
        for file, digest in ((None, "0"), ("a", None), ("b", "1"))
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "table.parquet")
    found = checked_files.read_checked_files(pq.ParquetFile(tmp_path / "table.parquet"), tmp_path)
    assert found == {"c": (checked_files.CheckedFile("c/b", "1"),)}
