"""`matches_live`: is the tensor on disk the one that the ranks held?"""

import json
import os
import shutil
import subprocess
from datetime import datetime, timezone

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from distprobe import attach, open_run
from distprobe.cli import main
from distprobe.format.attempts import RankRecord, write_rank
from distprobe.format.folder import create_folder
from distprobe.format.schema import CHECKPOINTS
from tests.checkpoint.files import FORMATS, check, flip_bit, held, prefixed, save, weights


@pytest.fixture
def run(tmp_path):
    folder = create_folder(tmp_path / "run")
    (folder.root / "ckpt").mkdir()
    return folder


def verdicts(run, live, key="tensor"):
    found = {}
    for row in check(run, held(live))[0]:
        found.setdefault(row["matches_live"], set()).add(row[key])
    return found


@pytest.mark.parametrize("kind", FORMATS)
def test_one_flipped_bit_is_false_for_that_tensor_alone(run, kind):
    live = weights()
    folder = save(kind, live, run.root / "ckpt")
    assert list(verdicts(run, live)) == [True]
    times = {file: file.stat() for file in folder.iterdir()}
    file = flip_bit(folder, live["layers.1.fc.weight"])
    os.utime(file, ns=(times[file].st_atime_ns, times[file].st_mtime_ns))
    found = verdicts(run, live)
    (wrong,) = found[False]
    assert wrong.endswith("layers.1.fc.weight")
    assert len(found[True]) == 4


def test_rows_and_manifest_hold_the_hashes_of_sha256sum(run):
    live = weights()
    folder = save("sharded", live, run.root / "ckpt")
    began = datetime.now(timezone.utc)
    rows, notes = check(run, held(live))
    lines = subprocess.check_output("sha256sum *", shell=True, cwd=folder, text=True)
    expected = {line[66:]: line[:64] for line in lines.splitlines()}
    (manifest,) = run.manifests.iterdir()
    files = json.loads(manifest.read_text())["checkpoints"][0]["files"]
    assert {file["path"]: file["sha256"] for file in files} == expected
    assert pq.read_schema(run.checkpoint_table).equals(CHECKPOINTS)
    assert notes == []
    for row in rows:
        assert row["file_sha256"] == expected[row["file"]]
        assert began <= row["checked_at"] <= datetime.now(timezone.utc)
        assert row["l2"] == pytest.approx(live[row["tensor"]].double().norm().item())
        assert row["shape"] == list(live[row["tensor"]].shape)


def test_a_deleted_checkpoint_keeps_its_rows_and_its_manifest(run):
    live = weights()
    folder = save("zip", live, run.root / "ckpt")
    before, _ = check(run, held(live))
    (folder / "last.pt").rename(folder / "notes.txt").write_text("pruned")
    assert check(run, held(live)) == (before, [])
    shutil.rmtree(folder)
    assert check(run, held(live)) == (before, [])
    assert len(list(run.manifests.glob("*.json"))) == 1


def test_a_checkpoint_never_seen_or_damaged_is_null_with_a_note(run):
    live = weights()
    file = save("safetensors", live, run.root / "ckpt") / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-5])
    rows, notes = check(run, held(live) + held(live, step=2, label="gone"))
    assert [row["matches_live"] for row in rows] == [None, None]
    assert rows[0]["unmatched"].startswith("damaged (truncated)")
    assert "gone before" in rows[1]["unmatched"]
    assert len(notes) == 2


def test_a_square_matrix_counts_as_transposed_only_beside_others_that_are(run):
    live = {"a.weight": torch.rand(3, 3), "b.weight": torch.rand(3, 5)}
    turned = {name: tensor.T.contiguous() for name, tensor in live.items()}
    save_file(turned, file := run.root / "ckpt/model.safetensors")
    assert verdicts(run, live) == {True: set(live)}
    save_file(live | {"a.weight": turned["a.weight"]}, file)
    assert verdicts(run, live) == {True: {"b.weight"}, False: {"a.weight"}}


def test_each_null_has_its_reason(run):
    live = weights()
    on_disk = {**live, "stray": torch.rand(3), "layers.0.fc.bias": live["layers.0.fc.bias"].half()}
    save("safetensors", on_disk, run.root / "ckpt")
    saved = held(weights(1), step=1) + held(live, step=2)
    saved[-1]["fingerprints"] = []
    rows, _ = check(run, saved)
    assert {row["unmatched"] for row in rows if row["step"] == 1} == {
        "the job saved to this path again later"
    }
    assert {row["fingerprint"] for row in rows if row["step"] == 1} == {None}
    assert {row["tensor"]: row["unmatched"] for row in rows[6:] if not row["matches_live"]} == {
        "stray": "no live name maps to this tensor",
        "layers.0.fc.bias": "the file holds float16 and the ranks held float32",
        "layers.1.fc.bias": "not every piece was recorded; call probe.checkpoint on every rank",
    }
    assert False not in [row["matches_live"] for row in rows]


@pytest.mark.parametrize(
    ("on_disk", "in_memory"),
    [
        ("module.", ""),
        ("_orig_mod.module.", ""),
        ("model.", ""),
        ("", "model."),
        ("", "transformer."),
        ("", "policy."),
        ("backbone.", ""),
        ("policy.module.", "policy."),
    ],
)
def test_names_map_across_prefixes_even_if_every_weight_is_stale(run, on_disk, in_memory):
    save("zip", prefixed(on_disk, weights()), run.root / "ckpt")
    assert list(verdicts(run, prefixed(in_memory, weights()))) == [True]
    assert list(verdicts(run, prefixed(in_memory, weights(1)))) == [False]


@pytest.mark.parametrize("copy", ["ema", "model_ema", "teacher", "optimizer", "best"])
def test_a_copy_of_the_model_is_never_taken_for_it(run, copy):
    live = weights()
    # Most of the copy is equal, as with a frozen backbone.
    other = {**live, "layers.1.fc.bias": torch.rand(7)}
    torch.save({copy: other, "model": live}, run.root / "ckpt" / "last.pt")
    save_file(other, run.root / "ckpt" / f"{copy}.safetensors")
    found = verdicts(run, live)
    assert found[True] == set(prefixed("model.", live))
    assert False not in found


def test_a_sound_copy_does_not_hide_damage_to_the_model(run):
    live = weights()
    damaged = {**live, "layers.1.fc.bias": torch.rand(7)}
    torch.save({"teacher": live, "ema": live, "model": damaged}, run.root / "ckpt" / "last.pt")
    assert verdicts(run, live)[False] == {"model.layers.1.fc.bias"}


def test_an_average_saved_alone_is_not_called_wrong(run):
    torch.save({"ema": {**weights(), "layers.1.fc.bias": torch.rand(7)}}, run.root / "ckpt/a.pt")
    assert list(verdicts(run, weights())) == [None]


def test_each_of_several_models_maps_to_its_own_file(run):
    live = prefixed("policy.", weights(0)) | prefixed("ref.", weights(1))
    save_file(weights(2), run.root / "ckpt" / "policy.safetensors")
    save_file(weights(1), run.root / "ckpt" / "other.safetensors")
    assert verdicts(run, live, "file") == {
        False: {"policy.safetensors"},
        True: {"other.safetensors"},
    }


def test_a_file_that_could_be_either_of_two_models_is_null(run):
    save("safetensors", weights(2), run.root / "ckpt")
    live = prefixed("policy.", weights(0)) | prefixed("ref.", weights(1))
    assert list(verdicts(run, live)) == [None]


def test_both_formats_of_one_model_are_checked(run):
    save("safetensors", weights(), run.root / "ckpt")
    torch.save(weights(1), run.root / "ckpt" / "pytorch_model.bin")
    found = verdicts(run, weights(), "file")
    assert found == {True: {"model.safetensors"}, False: {"pytorch_model.bin"}}


def test_swapped_layers_and_a_cut_tensor_are_false(run):
    live = weights()
    swapped = {
        **live,
        "layers.0.fc.weight": live["layers.1.fc.weight"],
        "layers.1.fc.weight": live["layers.0.fc.weight"],
        "layers.1.fc.bias": live["layers.1.fc.bias"][:3].clone(),
    }
    save("safetensors", swapped, run.root / "ckpt")
    assert verdicts(run, live)[True] == {"embed_tokens.weight", "layers.0.fc.bias"}
    assert len(verdicts(run, live)[False]) == 3


def test_a_tied_weight_maps_through_its_alias(run):
    live = weights()
    run.attempt(0).mkdir(parents=True)
    write_rank(run, RankRecord(0, 0, aliases={"lm_head.weight": "embed_tokens.weight"}))
    torch.save({**live, "lm_head.weight": live["embed_tokens.weight"]}, run.root / "ckpt" / "a.pt")
    assert verdicts(run, live) == {True: {*live, "lm_head.weight"}}


def test_stages_with_the_same_names_each_match_their_own_file(run):
    save_file(weights(0), run.root / "ckpt" / "first.safetensors")
    save_file(weights(1), run.root / "ckpt" / "second.safetensors")
    rows, _ = check(run, held(weights(0)) + held(weights(1), first_rank=1))
    assert [row["matches_live"] for row in rows] == [True] * 10


def test_a_weight_that_was_not_saved_is_noted(run):
    save("safetensors", weights(), run.root / "ckpt")
    _, notes = check(run, held({**weights(), "head.weight": torch.rand(3)}))
    assert notes == ["checkpoint ckpt: 1 live tensor not found in it: head.weight"]


def test_odd_paths_write_nothing_outside_the_run(run, tmp_path):
    odd = tmp_path / "é [a]* 'b\""
    odd.mkdir()
    save_file(weights(), odd / "model.safetensors")
    (odd / "model.safetensors").rename(odd / os.fsdecode(b"\xff\n.safetensors"))
    rows, _ = check(run, held(weights(), label=str(odd)))
    assert [row["matches_live"] for row in rows] == [True] * 5
    assert len(list(run.manifests.glob("*.json"))) == 1


def test_a_file_named_after_the_optimizer_may_hold_the_model_too(run):
    torch.save({"model": weights(1)}, run.root / "ckpt" / "model_and_optimizer.pt")
    assert list(verdicts(run, weights())) == [False]


def test_a_probed_job_with_two_models_and_a_tie_matches_until_a_bit_flips(tmp_path):
    torch.manual_seed(0)
    models = {
        name: torch.nn.Sequential(torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5))
        for name in ("policy", "critic")
    }
    models["policy"][1].weight = models["policy"][0].weight
    optimizer = torch.optim.Adam(torch.nn.ModuleDict(models).parameters())
    (folder := tmp_path / "ckpt").mkdir()
    with attach(models, optimizer, probes="grads", run_dir=tmp_path / "run", merge=False) as probe:
        sum(model(torch.arange(5)).square().sum() for model in models.values()).backward()
        optimizer.step()
        for name, model in models.items():
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, folder / f"{name}.pt")
        probe.checkpoint(folder)

    def weights_with(verdict):
        rows = open_run(tmp_path / "run").checkpoints(matches_live=verdict).to_pylist()
        return [(row["file"], row["tensor"]) for row in rows]

    assert (main(["merge", str(tmp_path / "run")]), len(weights_with(True))) == (0, 6)
    flip_bit(folder, models["critic"][1].bias)
    assert main(["merge", str(tmp_path / "run")]) == 1
    assert weights_with(False) == [("critic.pt", "model.1.bias")]
