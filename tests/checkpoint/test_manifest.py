"""`distprobe manifest` and the three forms that it writes."""

import json
import os
import pty
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from distprobe.checkpoint.manifest import hashing
from distprobe.checkpoint.manifest.records import read_manifest
from distprobe.cli import main
from distprobe.format.errors import InputError
from tests.checkpoint.files import FORMATS, run_json, save, weights

ODD_NAMES = ("a b", "é|<b>*.txt", "back\\slash", "new\nline", "-", os.fsdecode(b"\xff.bin"), "[0]")


def test_sha256sum_accepts_the_lines_until_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = save("sharded", weights(), tmp_path / "my ckpt")
    for name in ODD_NAMES:
        (folder / name).write_text(ascii(name))
    save("zip", weights(), tmp_path)
    assert main(["manifest", "my ckpt", "last.pt", "--output", "SHA256SUMS"]) == 0
    check = ["sha256sum", "--strict", "-c", "SHA256SUMS"]
    assert subprocess.check_output(check).count(b": OK\n") == len(ODD_NAMES) + 4
    (folder / "new\nline").write_text("other")
    assert subprocess.run(check, capture_output=True).returncode == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_a_manifest_does_not_depend_on_threads_or_times(tmp_path, monkeypatch, kind):
    folder = save(kind, weights(), tmp_path / "ckpt")
    for threads in (1, 8):
        monkeypatch.setattr(hashing, "MAX_THREADS", threads)
        for file in folder.iterdir():
            os.utime(file, (threads, threads))
        main(["manifest", str(folder), "--output", str(tmp_path / f"{threads}.json")])
    assert (tmp_path / "1.json").read_bytes() == (tmp_path / "8.json").read_bytes()


def test_it_records_json_keys_and_a_missing_path_but_no_secret(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    folder = save("safetensors", {"w": torch.tensor([3.0, 4.0, torch.nan])}, tmp_path / "ckpt")
    (folder / "config.json").write_text('{"token": "hf_secret", "a": 1}\r\n', "utf-8-sig")
    output = tmp_path / "new" / "m.json"
    status, manifest = run_json(capsys, "manifest", f"best={folder}", "gone=no/such", "-o", output)
    assert (status, manifest) == (0, json.loads(output.read_text()))
    assert "hf_secret" not in output.read_text()
    assert manifest["versions"]["torch"] == torch.__version__
    best, gone = manifest["checkpoints"]
    assert (gone["label"], gone["path"], gone["exists"]) == ("gone", "no/such", False)
    assert (best["label"], best["files"][0]["json_keys"]) == ("best", ["a", "token"])
    (tensor,) = best["tensors"]
    assert (tensor["shape"], tensor["n_nan"], tensor["l2"]) == ([3], 1, pytest.approx(5))
    assert len(tensor["sketch"]) == 64


def test_values_past_float_range_leave_strict_json(tmp_path, capsys):
    save("safetensors", {"w": torch.full((99,), 1.7e308, dtype=torch.float64)}, tmp_path)
    _, manifest = run_json(capsys, "manifest", tmp_path)
    assert manifest["checkpoints"][0]["tensors"][0]["max"] == 1.7e308


def test_a_path_with_an_equals_sign_is_no_label(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    torch.save(weights(), "epoch=1-step=9.ckpt")
    paths = ("epoch=1-step=9.ckpt", "best=epoch=1-step=9.ckpt", "epoch=2-step=18.ckpt")
    _, manifest = run_json(capsys, "manifest", *paths)
    assert [(c["label"], c["path"], c["exists"]) for c in manifest["checkpoints"]] == [
        (paths[0], paths[0], True),
        ("best", paths[0], True),
        (paths[2], paths[2], False),
    ]


def test_markdown_keeps_names_as_text(tmp_path):
    save("safetensors", {"a|b\n<script>[x](y)": torch.ones(2, 3)}, tmp_path / "ckpt")
    main(["manifest", str(tmp_path / "ckpt"), "--output", str(tmp_path / "m.md")])
    row = (tmp_path / "m.md").read_text().splitlines()[-1]
    assert row.startswith(
        r"| a\|b\\n&lt;script&gt;\[x\](y) | model.safetensors | float32 | 2 x 3 |"
    )


def test_the_output_never_overwrites_a_checkpoints_file(tmp_path, capsys):
    folder = save("safetensors", weights(), tmp_path)
    (folder / "config.json").write_text("{}")
    before = {file: file.read_bytes() for file in folder.iterdir()}
    for output in (*before, folder):
        assert main(["manifest", str(folder), "--output", str(output)]) == 2
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_damaged_file_is_hashed_recorded_and_status_1(tmp_path, capsys):
    (tmp_path / "model.safetensors").write_text("<html>")
    status, manifest = run_json(capsys, "manifest", tmp_path)
    (record,) = manifest["checkpoints"]
    assert (status, record["files"][0]["size"]) == (1, 6)
    assert record["problems"][0]["problem"] == "corrupt"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_manifest_reads_back_after_an_editor_saved_it(tmp_path, encoding):
    path = tmp_path / "m.json"
    main(["manifest", str(save("zip", weights(), tmp_path / "ckpt")), "--output", str(path)])
    records = read_manifest(path)
    edited = json.loads(path.read_text()) | {"a_later_key": 1}
    path.write_text(json.dumps(edited, indent=4, sort_keys=True).replace("\n", "\r\n"), encoding)
    assert read_manifest(path) == records
    path.write_text(json.dumps(edited | {"format_version": 2}))
    with pytest.raises(InputError, match=r"format version 2.*upgrade"):
        read_manifest(path)


def test_progress_is_shown_on_a_terminal_and_nowhere_else(tmp_path, monkeypatch, capsys):
    save("safetensors", weights(), tmp_path)
    main(["manifest", str(tmp_path)])
    assert capsys.readouterr().err == ""
    screen, terminal = pty.openpty()
    with os.fdopen(terminal, "w") as stderr, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stderr)
        main(["manifest", f"best={tmp_path}"])
        print("end", file=stderr, flush=True)
        shown = b""
        while b"end" not in shown:
            shown += os.read(screen, 1 << 16)
    os.close(screen)
    assert b"hashing 'best'" in shown
    assert b"100%" in shown


def test_a_version_1_manifest_still_describes_its_checkpoint(tmp_path, capsys):
    frozen = Path(__file__).parent / "frozen"
    manifest, folder = frozen / "manifest-v1.json", frozen / "checkpoint"
    assert run_json(capsys, "verify", folder, "--manifest", manifest)[1]["problems"] == []
    assert run_json(capsys, "diff", manifest, folder)[1]["identical"]
    main(["manifest", str(folder), "--output", str(tmp_path / "now.json")])
    (then,), (now,) = read_manifest(manifest), read_manifest(tmp_path / "now.json")
    assert (now.files, len(now.tensors)) == (then.files, 3)
    for old, new in zip(then.tensors, now.tensors, strict=True):
        assert [new.l2, *new.sketch] == pytest.approx([old.l2, *old.sketch], abs=1e-4)
        assert replace(new, l2=old.l2, sketch=old.sketch) == old
