"""A record of any length gets the tokens of the whole, in memory that does not grow with it."""

import json
import random
import subprocess
import sys

import numpy as np
import pytest

from distprobe import tokens
from distprobe.workload.data import long_records, text_records
from distprobe.workload.data.token_files import manifest_tokenizer, map_tokens
from distprobe.workload.data.tokenizer import load_tokenizer
from tests.workload.jobs import SMALL, jsonl, run, sentences

_DRAW = random.Random(0)
TEXTS = {
    "prose": " ".join(sentences(400)),
    "spaces": "".join(_DRAW.choices(["the", " ", "   ", "\n", "cat", "\t"], k=4000)),
    "bytes": "".join(_DRAW.choices("日本語🙂é\ufffd", k=6000)),
    "one word": "".join(_DRAW.choices(["cat", "dog", "the"], k=3000)),
    "one letter": "a" * 9001,
}


@pytest.fixture(scope="module", params=["sentencepiece", "hugging face"])
def tokenizer(request, token_folder):
    if request.param == "sentencepiece":
        return manifest_tokenizer(token_folder)
    return load_tokenizer(request.getfixturevalue("distilgpt2"))


@pytest.mark.parametrize("name", TEXTS)
def test_a_record_in_parts_has_the_ids_and_text_of_the_whole(tokenizer, monkeypatch, name):
    monkeypatch.setattr(text_records, "PART_CHARACTERS", 1001)
    monkeypatch.setattr(long_records, "_STRETCH_TOKENS", 101)
    encoder, parts = (
        long_records.LongRecordEncoder(tokenizer),
        text_records.in_parts([TEXTS[name]], ""),
    )
    ids = [number for part in parts for number in encoder.encode(part)]
    # How a long run of one letter splits depends on where it began, which the context cannot show.
    if name != "one letter":
        assert ids == tokenizer.encode([TEXTS[name]])[0]
    assert "".join(long_records.decode_in_stretches(np.array(ids), tokenizer)) == TEXTS[name]


def test_long_and_short_records_each_get_one_eos_and_pass_the_audits(tmp_path, token_folder):
    tokenizer, texts = manifest_tokenizer(token_folder), ["a", TEXTS["prose"] * 40, "b", "c"]
    (tmp_path / "a.jsonl").write_text(jsonl(texts), encoding="utf-8")
    keys = [
        f"data.path={tmp_path}/a.jsonl",
        f"tokenizer={tokenizer.path}",
        "data.val_fraction=0.25",
    ]
    assert tokens.main([*keys, f"output={tmp_path}/out"]) == 0
    ids = [[*one, tokenizer.special_ids["eos"]] for one in tokenizer.encode(texts)]
    assert map_tokens(tmp_path / "out", "train").tolist() == [*ids[0], *ids[1], *ids[2]]
    assert map_tokens(tmp_path / "out", "val").tolist() == ids[3]


_PEAKS = """
import re, sys
from distprobe import tokens
for path in sys.argv[2:]:
    keys = [f"data.path={path}", f"tokenizer={sys.argv[1]}", f"output={path}.out"]
    assert tokens.main([*keys, *["data.max_tokens=10000"] * ("huge" in path)]) == 0
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_does_not_grow_with_a_line(tmp_path, token_folder):
    # The first file has the text of the second in short lines, and sets the peak to compare with.
    repeats = {"lines.txt": 400, "long.txt": 400, "huge.txt": 8000, "huge.jsonl": 8000}
    for name, times in repeats.items():
        line = (TEXTS["prose"] + "\n" * (name == "lines.txt")) * times
        (tmp_path / name).write_text(jsonl([line]) if "json" in name else line, encoding="utf-8")
    command = [sys.executable, "-c", _PEAKS, token_folder / "tokenizer.model", *repeats]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    first, *_, last = map(int, done.stderr.split())
    assert (tmp_path / "huge.txt").stat().st_size > 70e6
    assert last - first < 60_000, "kB"


def test_tokens_and_training_list_what_they_leave_out(tmp_path, corpus, capsys):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.jsonl").symlink_to(corpus)
    (folder / "b\x1b.csv").write_text("text\nx\n")
    line = f"left out {folder}/b\\x1b.csv: cannot read .csv files"
    assert (
        tokens.main([f"data.path={folder}", f"output={tmp_path}/out", "data.max_tokens=900"]) == 0
    )
    printed = capsys.readouterr().out
    assert line in printed
    assert "audits passed; 1 of the files and folders left out" in printed
    assert "train stopped at data.max_tokens=900" in printed
    audit = json.loads((tmp_path / "out/audit.json").read_text())
    assert audit["files"] == {"train": [f"{folder}/a.jsonl"]}
    assert list(audit["left_out"]) == [f"{folder}/b\x1b.csv"]
    run(*SMALL, f"data.path={folder}", f"run_dir={tmp_path}/run")
    assert line in capsys.readouterr().out
