"""Users' corpora, however they were saved."""

import pytest

from distprobe.cli.config.compose import compose_config
from distprobe.cli.config.sections import build
from distprobe.format.errors import InputError
from distprobe.workload.config import DataConfig
from distprobe.workload.data.corpus import corpus_splits
from tests.workload.jobs import SAVED_AS, jsonl

TEXTS = ["naïve café", "  indented, with a\ttab", "日本語 \u2028 and 🙂"]


def splits(*keys):
    data = build(DataConfig, compose_config("tokens", keys)["data"])
    return {name: [r.text for r in split()] for name, split in corpus_splits(data).items()}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_file_reads_as_a_clean_one_does(tmp_path, variant):
    (tmp_path / "train.txt").write_bytes(SAVED_AS[variant]("\n".join(TEXTS) + "\n"))
    (tmp_path / "dev.jsonl").write_bytes(SAVED_AS[variant](jsonl(TEXTS)))
    assert splits(f"data.path={tmp_path}") == {"train": TEXTS, "val": TEXTS}
    assert splits(f"data.path={tmp_path}", "data.text_record=file")["train"] == ["\n".join(TEXTS)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut sh', "not valid JSON"),
        (b'{"body": "a", "id": 1}', "no field 'text'.*'body', 'id'"),
        (b'{"text": null}', "must be text, not null"),
        (b'["a"]', "expected an object"),
        (b'{"text": "caf\xe9"}', "save the file as UTF-8"),
        (b'{"text": "\\ud800"}', "surrogate"),
        (b"[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_reported_with_its_number(tmp_path, line, message):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line + b"\n")
    with pytest.raises(InputError, match=f"a.jsonl, line 3: .*{message}"):
        splits(f"data.path={tmp_path}/a.jsonl")


def test_a_corpus_without_splits_holds_out_evenly_spread_records(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join("abcdefgh"))
    found = splits(f"data.path={tmp_path}/a.txt", "data.val_fraction=0.25")
    assert found == {"train": list("abcefg"), "val": list("dh")}
