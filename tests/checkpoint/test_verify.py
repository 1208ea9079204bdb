"""`distprobe verify` names each fault, and passes what is sound."""

import io
import json
import os
import pickle
import shutil

import numpy as np
import pytest
import sentencepiece
import torch
from safetensors.torch import save_file

from distprobe.cli import main
from tests.checkpoint.files import FORMATS, flip_bit, prefixed, run_json, save, weights

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 12345\n"


@pytest.fixture
def verify(capsys):
    def found(path, *args):
        status, result = run_json(capsys, "verify", path, *args)
        errors = [p for p in result["problems"] if p["severity"] == "error"]
        assert (status, result["ok"]) == ((1, False) if errors else (0, True))
        return [(p["problem"], p["path"], p["tensor"]) for p in result["problems"]]

    return found


def largest(folder):
    files = [file for file in folder.iterdir() if not file.name.startswith(".")]
    return max(files, key=lambda file: file.stat().st_size)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_sound_checkpoint_passes_and_one_cut_anywhere_is_truncated(tmp_path, verify, kind):
    file = largest(save(kind, weights(), tmp_path))
    assert verify(tmp_path) == []
    data = file.read_bytes()
    for size in (0, 1, 5, 9, 30, 200, len(data) // 2, len(data) - 23, len(data) - 1):
        file.write_bytes(data[:size])
        assert verify(tmp_path) == [("truncated", file.name, None)], size


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (POINTER.encode(), "lfs_pointer"),
        (POINTER.replace("\n", "\r\n").encode(), "lfs_pointer"),
        (b"\n<!DOCTYPE html><html><title>403</title></html>", "corrupt"),
        (b"Entry not found" * 1000, "corrupt"),
        (bytes(20000), "corrupt"),
    ],
    ids=["pointer", "crlf", "html", "text", "zeros"],
)
def test_what_a_failed_download_leaves_is_named(tmp_path, verify, kind, content, problem):
    file = largest(save(kind, weights(), tmp_path))
    file.write_bytes(content)
    assert verify(tmp_path) == [(problem, file.name, None)]


@pytest.mark.parametrize("kind", ["zip", "dcp"])
def test_an_archives_own_checksum_finds_a_flipped_bit_with_no_manifest(tmp_path, verify, kind):
    file = flip_bit(save(kind, weights(), tmp_path), weights()["layers.0.fc.bias"])
    assert verify(tmp_path) == [("corrupt", file.name, "model.layers.0.fc.bias")]


def test_a_numpy_archive_is_checked_for_damage(tmp_path, verify):
    moments = weights()["embed_tokens.weight"]
    np.savez(file := tmp_path / "optimizer.npz", moments=moments.numpy())
    assert verify(tmp_path) == []
    flip_bit(tmp_path, moments)
    assert verify(tmp_path) == [("corrupt", file.name, "moments")]
    file.write_bytes(file.read_bytes()[:-30])
    assert verify(tmp_path) == [("truncated", file.name, None)]


def test_an_index_is_held_to_its_shards(tmp_path, verify):
    index = save("sharded", weights(), tmp_path) / "model.safetensors.index.json"
    first, second = (f"model-0000{n}-of-00002.safetensors" for n in (1, 2))
    assert verify(index) == []
    save_file({"embed_tokens.weight": torch.ones(1), "stray": torch.ones(1)}, tmp_path / first)
    (tmp_path / second).unlink()
    assert (
        verify(tmp_path)
        == verify(index)
        == [
            ("index_mismatch", first, "layers.0.fc.weight"),
            ("index_mismatch", first, "stray"),
            ("missing_file", second, None),
        ]
    )
    index.unlink()
    assert verify(tmp_path) == [("missing_file", second, None)]


def test_an_index_cannot_point_outside_its_checkpoint(tmp_path, verify):
    save("safetensors", weights(), tmp_path)
    index = tmp_path / "ckpt" / "model.safetensors.index.json"
    index.parent.mkdir()
    index.write_text(json.dumps({"weight_map": {"w": "../model.safetensors"}}))
    assert verify(index) == verify(index.parent) == [("missing_file", "../model.safetensors", None)]


@pytest.mark.parametrize("lost", [".metadata", "__0_0.distcp"])
def test_a_dcp_folder_needs_all_its_files(tmp_path, verify, lost):
    (save("dcp", weights(), tmp_path) / lost).unlink()
    assert verify(tmp_path) == [("missing_file", lost, None)]


def test_dcp_chunks_must_cover_their_tensor(tmp_path, verify):
    file = save("dcp", weights(), tmp_path) / ".metadata"
    metadata = pickle.loads(file.read_bytes())
    metadata.state_dict_metadata["model.layers.0.fc.bias"].size = torch.Size([14])
    file.write_bytes(pickle.dumps(metadata))
    assert verify(tmp_path) == [("index_mismatch", ".metadata", "model.layers.0.fc.bias")]


def test_a_cache_snapshot_is_read_through_its_links(tmp_path, verify):
    repository = tmp_path / "models--org--name"
    blob = save("safetensors", weights(), repository / "blobs") / "model.safetensors"
    blob = blob.rename(blob.with_name("0123abcd"))
    snapshot = repository / "snapshots" / "c0ffee"
    snapshot.mkdir(parents=True)
    (snapshot / "model.safetensors").symlink_to("../../blobs/0123abcd")
    assert verify(snapshot) == verify(repository) == verify(blob) == []
    blob.unlink()
    for path in (snapshot, repository, snapshot / "model.safetensors"):
        assert verify(path) == [("missing_file", "model.safetensors", None)]


def test_a_folder_without_its_weights_or_with_a_cut_config_fails(tmp_path, verify):
    assert verify(tmp_path) == [("missing_file", ".", None)]
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}', "utf-16")
    assert verify(tmp_path) == [("missing_file", "model.safetensors", None)]
    save("safetensors", weights(), tmp_path)
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2')
    assert verify(tmp_path) == [("truncated", "config.json", None)]


def test_other_files_in_a_folder_are_no_fault(tmp_path, verify):
    save("safetensors", weights(), tmp_path)
    (tmp_path / "train.bin").write_bytes(bytes(range(256)))
    (tmp_path / "log.json").write_text('{"loss": 1}\n{"loss": NaN}\n')
    (tmp_path / "report.html").write_text("<html></html>")
    (tmp_path / "DONE").touch()
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe.pt")
    assert verify(tmp_path) == []


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("value", ["nan", "inf"])
def test_a_non_finite_weight_is_named(tmp_path, verify, kind, value):
    state = weights()
    state["layers.1.fc.bias"][3] = float(value)
    state["attn.mask"] = torch.full((4, 4), -torch.inf).triu(1)
    ((problem, _, tensor),) = verify(save(kind, state, tmp_path))
    assert problem == "non_finite"
    assert tensor.endswith("layers.1.fc.bias")


def test_non_finite_optimizer_state_fails_and_a_best_score_of_inf_does_not(tmp_path, verify):
    moments = {"state": {0: {"exp_avg_sq": torch.tensor([1.0, torch.inf])}}}
    state = {"model": weights(), "optimizer": moments, "best": torch.tensor(torch.inf)}
    torch.save(state, tmp_path / "a.pt")
    assert verify(tmp_path) == [("non_finite", "a.pt", "optimizer.state.0.exp_avg_sq")]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("prefix", ["module.", "_orig_mod."])
def test_wrapped_names_are_a_warning(tmp_path, capsys, kind, prefix):
    status, result = run_json(capsys, "verify", save(kind, prefixed(prefix, weights()), tmp_path))
    assert (status, result["ok"]) == (0, True)
    assert [problem["problem"] for problem in result["problems"]] == ["wrapped_names"]


def write_sentencepiece(folder, size):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(f"w{n}" for n in range(100))]),
        model_writer=model,
        vocab_size=size,
        model_type="word",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return "tokenizer.model"


def write_tokenizer_json(folder, size):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{n}": n for n in range(size - 1)})
    )
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    return "tokenizer.json"


def write_vocab_txt(folder, size):
    (folder / "vocab.txt").write_text("".join(f"w{n}\r\n" for n in range(size)), "utf-8-sig")
    return "vocab.txt"


@pytest.mark.parametrize("write", [write_sentencepiece, write_tokenizer_json, write_vocab_txt])
def test_a_tokenizer_may_not_outgrow_the_embedding(tmp_path, verify, write):
    save("safetensors", weights() | {"pos_emb.weight": torch.rand(99, 8)}, tmp_path)
    for size in (40, 50):
        write(tmp_path, size)
        assert verify(tmp_path) == []
    name = write(tmp_path, 51)
    assert verify(tmp_path) == [("vocab_mismatch", name, "embed_tokens.weight")]


@pytest.mark.parametrize("kind", FORMATS)
def test_a_manifest_finds_the_changed_tensor_in_a_moved_copy(tmp_path, verify, kind):
    manifest = tmp_path / "manifest.json"
    assert main(["manifest", str(save(kind, weights(), tmp_path / "a")), "-o", str(manifest)]) == 0
    copy = shutil.move(tmp_path / "a", tmp_path / "b")
    assert verify(copy, "--manifest", manifest) == []
    file = flip_bit(copy, weights()["layers.1.fc.weight"])
    ((_, path, tensor),) = (p for p in verify(copy, "--manifest", manifest) if p[0] == "changed")
    assert path == file.name
    assert tensor.endswith("layers.1.fc.weight")


def test_a_manifest_finds_missing_extra_and_changed_files(tmp_path, verify):
    folder = save("safetensors", weights(), tmp_path / "a")
    manifest = folder / "manifest.json"
    for name in ("kept.txt", "lost.txt"):
        (folder / name).write_text("one")
    for _ in range(2):
        main(["manifest", str(folder), "--output", str(manifest)])
        assert verify(folder, "--manifest", manifest) == []
    (folder / "kept.txt").write_text("two")
    (folder / "lost.txt").rename(folder / "new.txt")
    assert verify(folder, "--manifest", manifest) == [
        ("changed", "kept.txt", None),
        ("missing_file", "lost.txt", None),
        ("extra_file", "new.txt", None),
    ]
    assert verify(folder / "model.safetensors", "--manifest", manifest) == []
    gone = tmp_path / "gone"
    assert verify(gone, "--manifest", manifest) == [("missing_file", str(gone), None)]


def test_a_label_picks_a_checkpoint_from_a_manifest_of_several(tmp_path, verify, capsys):
    a, b = (save("safetensors", weights(seed), tmp_path / f"ckpt{seed}") for seed in (0, 1))
    manifest = tmp_path / "m.json"
    main(["manifest", f"base={a}", f"tuned={b}", "--output", str(manifest)])
    assert verify(b, "--manifest", manifest) == verify(tmp_path, "--manifest", manifest) == []
    assert len(verify(f"base={b}", "--manifest", manifest)) == 5
    assert main(["verify", str(shutil.move(b, tmp_path / "c")), "--manifest", str(manifest)]) == 2
    assert "base, tuned" in capsys.readouterr().err


def test_bad_input_is_one_message_and_status_2(tmp_path, capsys):
    file = save("safetensors", weights(), tmp_path) / "model.safetensors"
    for args, expected in (
        ([tmp_path / "nowhere"], "does not exist"),
        ([tmp_path, "--manifest", tmp_path / "nowhere"], "does not exist"),
        ([tmp_path, "--manifest", file], "is not a manifest"),
        (["label="], "names no path"),
    ):
        assert main(["verify", *map(str, args)]) == 2
        output = capsys.readouterr()
        assert expected in output.err
        assert (output.out, output.err.count("\n")) == ("", 1)


def test_names_cannot_steer_the_terminal(tmp_path, capsys):
    save_file({"[red]\x1b[2Jw": torch.tensor([torch.nan])}, tmp_path / "a.safetensors")
    assert main(["verify", str(tmp_path)]) == 1
    assert r"[red]\x1b[2Jw holds 1 NaN" in capsys.readouterr().out
