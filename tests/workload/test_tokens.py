"""Token folders, and each audit both passing and failing."""

import json
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distprobe import capture, tokens
from distprobe.workload.data import batches
from distprobe.workload.data.batch_timing import batch_builders
from tests.workload.jobs import FROZEN, SMALL, jsonl, refusal, sentences


def failures(capsys, *arguments):
    """The audits that fail, with their messages."""
    capsys.readouterr()
    status = tokens.main([str(argument) for argument in arguments])
    lines = [line.split(maxsplit=2) for line in capsys.readouterr().out.splitlines()]
    failed = {line[1]: line[2] for line in lines if line[:1] == ["FAILED"]}
    assert status == bool(failed)
    return failed


def figures(folder, audit):
    audits = json.loads((folder / "audit.json").read_text())["audits"]
    return next(a["figures"] for a in audits if (a["split"], a["audit"]) == ("train", audit))


def test_the_files_hold_each_record_and_an_eos(token_folder):
    model = sentencepiece.SentencePieceProcessor(model_file=str(token_folder / "tokenizer.model"))
    texts = [text for index, text in enumerate(sentences()) if index % 20 != 19]
    expected = [i for text in texts for i in [*model.encode(text), model.eos_id()]]
    assert np.fromfile(token_folder / "train.bin", "<u2").tolist() == expected
    assert figures(token_folder, "counts") == {"tokens": len(expected), "eos": len(texts)}
    assert figures(token_folder, "largest_id") == {"largest_id": max(expected)}
    assert figures(token_folder, "passes") == {"passes": 20 * 48 / ((len(expected) - 1) // 64)}


def test_the_share_of_straddling_windows_is_that_of_a_direct_count(tmp_path, corpus):
    assert tokens.main([f"data.path={corpus}", "data.window=3", f"output={tmp_path}"]) == 0
    ids = np.fromfile(tmp_path / "train.bin", "<u2").tolist()
    crossed = [2 in ids[start : start + 3] for start in range(0, len(ids) - 3, 3)]
    assert 0 < figures(tmp_path, "straddling")["share"] == np.mean(crossed) < 1


def test_the_manifests_hashes_are_sha256sums(token_folder):
    manifest = json.loads((token_folder / "tokens.json").read_text())
    hashes = {split["file"]: split["sha256"] for split in manifest["splits"].values()}
    lines = [f"{h}  {name}\n" for name, h in (hashes | manifest["tokenizer"]["sha256"]).items()]
    assert len(lines) == 3
    subprocess.run(["sha256sum", "-c"], input="".join(lines).encode(), cwd=token_folder, check=True)


def test_version_1_token_folders_pass_their_audits(capsys):
    assert failures(capsys, f"data.path={FROZEN}/v1/tokens", "data.window=8") == {}


def test_a_trained_tokenizer_is_lossless_on_any_script(tmp_path, capsys):
    texts = ["".join(map(chr, range(0x4E00, 0x5200))), "  two  spaces ", "a\r\n\tb", "ﬁ Ⅷ 🙂", ""]
    (tmp_path / "a.jsonl").write_text(jsonl(texts), encoding="utf-8")
    keys = [f"data.path={tmp_path}/a.jsonl", "data.vocab_size=300", f"output={tmp_path}/out"]
    assert failures(capsys, *keys) == {}


def test_a_large_vocabulary_takes_uint32(tmp_path, capsys):
    transformers, tokenizers = map(pytest.importorskip, ("transformers", "tokenizers"))
    words = tokenizers.models.WordLevel({f"w{i}": i for i in range(70_000)}, unk_token="w1")
    fast = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), eos_token="w0"
    )
    fast.save_pretrained(tmp_path / "wide")
    (tmp_path / "a.txt").write_text("w69999\nw65536\n")
    keys = [f"data.path={tmp_path}/a.txt", f"tokenizer={tmp_path}/wide", "data.window=2"]
    assert failures(capsys, *keys, f"output={tmp_path}/out") == {}
    assert np.fromfile(tmp_path / "out/train.bin", "<u4").tolist() == [69999, 0, 65536, 0]


def test_max_tokens_cuts_each_split(tmp_path, corpus, capsys):
    keys = [f"data.path={corpus}", "data.max_tokens=51", "data.window=8", f"output={tmp_path}"]
    assert failures(capsys, *keys) == {}
    assert {(tmp_path / name).stat().st_size for name in ("train.bin", "val.bin")} == {102}


def test_t5s_tokenizer_loads_and_its_lossy_line_is_named(tmp_path, t5_spiece, capsys):
    (tmp_path / "a.txt").write_text("A plain sentence.\nf(x) = {x}\n")
    keys = [f"data.path={tmp_path}/a.txt", f"tokenizer={t5_spiece}", "data.window=4"]
    failed = failures(capsys, *keys, f"output={tmp_path}/out")
    assert list(failed) == ["round_trip"] and "a.txt, line 2" in failed["round_trip"]


@pytest.mark.parametrize(
    ("damage", "audits"),
    [
        (lambda ids: np.r_[ids[1], ids[0], ids[2:]], {"file_hash", "round_trip"}),
        (lambda ids: np.r_[ids, ids[0]], {"file_hash", "counts"}),
        (lambda ids: np.r_[2, ids[1:]], {"file_hash", "round_trip", "counts"}),
        (lambda ids: np.r_[320, ids[1:]], {"file_hash", "round_trip", "largest_id"}),
        (lambda ids: ids[:0], {"file_hash", "round_trip", "counts", "straddling"}),
    ],
)
def test_a_damaged_file_fails_its_audits(tmp_path, token_folder, capsys, damage, audits):
    folder = shutil.copytree(token_folder, tmp_path / "copy")
    damage(np.fromfile(folder / "train.bin", "<u2")).astype("<u2").tofile(folder / "train.bin")
    assert failures(capsys, f"data.path={folder}").keys() == audits
    job = [*SMALL, f"data.path={folder}", f"run_dir={tmp_path}/run"]
    assert "train.bin has SHA-256" in refusal(capture.main, capsys, *job)


def targets_not_shifted(gather):
    return lambda *arguments: (gather(*arguments)[0],) * 2


def overlap_scored_twice(slide):
    return lambda n, window, stride: (s := slide(n, window, stride)[0], np.full_like(s, window))


def position_not_saved(advance):
    return lambda cursor, *rest: (advance(cursor, *rest)[0], replace(cursor, position=0))


def half_the_data_twice(advance):
    return lambda *arguments: ((found := advance(*arguments))[0] // 128 * 128, found[1])


@pytest.mark.parametrize(
    ("name", "fault", "audit"),
    [
        ("gather", targets_not_shifted, "shifted_targets"),
        ("sliding_windows", overlap_scored_twice, "sliding_window"),
        ("next_starts", position_not_saved, "resume"),
        ("next_starts", half_the_data_twice, "passes"),
    ],
)
def test_a_faulty_loader_fails_its_audit(token_folder, capsys, monkeypatch, name, fault, audit):
    monkeypatch.setattr(batches, name, fault(getattr(batches, name)))
    assert list(failures(capsys, f"data.path={token_folder}")) == [audit]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 20), st.integers(1, 60), st.integers(1, 20))
def test_sliding_windows_score_each_target_once(window, extra, stride):
    starts, scored = batches.sliding_windows(window + extra, window, min(stride, window))
    pairs = zip(starts, scored, strict=True)
    targets = [t for start, n in pairs for t in range(start + 1, start + window + 1)[-n:]]
    assert targets == list(range(1, window + extra))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_the_four_timed_ways_build_the_same_batches():
    plan = [np.array([0, 9, 4]), np.array([11, 1, 2])]
    ways = batch_builders(np.arange(100, 120, dtype="<u2"), 8, plan)
    assert len(ways) == 4
    for way in ways.values():
        for starts, (inputs, targets) in zip(plan, way, strict=True):
            expected = 100 + torch.tensor(starts)[:, None] + torch.arange(8)
            assert torch.equal(inputs, expected) and torch.equal(targets, expected + 1)


def test_building_again_keeps_what_is_there(tmp_path, corpus, capsys):
    keys = [f"data.path={corpus}", f"output={tmp_path}"]
    assert tokens.main(keys) == 0
    before = (tmp_path / "train.bin").read_bytes()
    assert tokens.main([*keys, "benchmark=true"]) == 0
    assert len(json.loads((tmp_path / "audit.json").read_text())["microseconds_per_batch"]) == 4
    assert "holds other files" in refusal(tokens.main, capsys, *keys, "data.vocab_size=300")
    assert (tmp_path / "train.bin").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ({"splits": {"train": {"file": "train.bin"}}}, "splits.train lacks sha256"),
        ({"dtype": "float32"}, "damaged"),
    ],
)
def test_a_manifest_that_cannot_be_read_is_refused(tmp_path, token_folder, capsys, change, message):
    path = shutil.copytree(token_folder, tmp_path / "copy") / "tokens.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert message in refusal(tokens.main, capsys, f"data.path={path.parent}")


def test_a_bad_corpus_leaves_nothing_behind(tmp_path, capsys):
    (tmp_path / "empty.txt").write_text("\n\n")
    keys = [f"data.path={tmp_path}/empty.txt", f"output={tmp_path}/out"]
    assert "no text" in refusal(tokens.main, capsys, *keys)
    assert [path.name for path in tmp_path.iterdir()] == ["empty.txt"]
