"""Users' corpora, however they were saved."""

import bz2
import gzip
import io
import json
import lzma
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distprobe.cli.config.compose import compose_config
from distprobe.cli.config.sections import build
from distprobe.format.errors import InputError
from distprobe.workload.config import DataConfig
from distprobe.workload.data import json_records, text_records
from distprobe.workload.data.corpus import corpus_splits
from distprobe.workload.data.corpus_files import find_corpus_files
from tests.mutations import ROUNDS, mutated_bytes
from tests.workload.jobs import SAVED_AS, jsonl

TEXTS = ["naïve café", "  indented, with a\ttab", "日本語 \u2028 and 🙂"]


def config(*keys):
    return build(DataConfig, compose_config("tokens", keys)["data"])


def read(data):
    found = corpus_splits(data, find_corpus_files(data), hold_out=not data.path.is_dir())
    return {
        name: [record.text for record in text_records.whole_records(split())]
        for name, split in found.items()
    }


def splits(*keys):
    return read(config(*keys))


def table_bytes(write, texts=TEXTS, kind=None):
    table = pa.table({"id": range(len(texts)), "text": pa.array(texts, kind)})
    write(table, buffer := io.BytesIO())
    return buffer.getvalue()


def _write_arrow(new):
    def write(table, file):
        with new(file, table.schema) as writer:
            writer.write(table)

    return write


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


LINES, PLAIN = jsonl(TEXTS).encode(), "\n".join(TEXTS).encode()
OBJECTS = [{"meta": {"a": [1, None]}, "text": text} for text in TEXTS]
KEPT_AS = {
    "a.jsonl.gz": gzip.compress(LINES[:20]) + gzip.compress(LINES[20:]),
    "a.jsonl.zst": zstd(LINES[:20]) + zstd(LINES[20:]),
    "a.json.bz2": bz2.compress(LINES),
    "a.txt.xz": lzma.compress(PLAIN),
    "utf16.TXT.GZ": gzip.compress(PLAIN.decode().encode("utf-16")),
    "compressed.jsonl": gzip.compress(LINES),
    "unpacked.jsonl.gz": LINES,
    "array.json": json.dumps(OBJECTS).encode(),
    "indented.json": json.dumps(OBJECTS, indent=2, ensure_ascii=False).encode(),
    "strings.json": json.dumps(TEXTS).encode(),
    "from_jq.json": "\n".join(json.dumps(one, indent=2) for one in OBJECTS).encode(),
    "data.jsonl.00": LINES,
    "data.jsonl.txt": LINES,
    "part-00000": LINES,
    "a.parquet": table_bytes(pq.write_table),
    "000000_0": table_bytes(pq.write_table, kind=pa.large_binary()),
    "categories.parquet": table_bytes(pq.write_table, kind=pa.dictionary(pa.int8(), pa.string())),
    "stream.arrow": table_bytes(_write_arrow(pa.ipc.new_stream)),
    "file.arrow": table_bytes(_write_arrow(pa.ipc.new_file)),
}


@pytest.mark.parametrize("name", KEPT_AS)
def test_data_is_read_as_people_keep_it(tmp_path, name):
    (tmp_path / name).write_bytes(KEPT_AS[name])
    assert splits(f"data.path={tmp_path}") == {"train": TEXTS}
    assert splits(f"data.path={tmp_path / name}", "data.val_fraction=0")["train"] == TEXTS


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.jsonl", LINES), ("a.txt", PLAIN), ("a.jsonl.gz", gzip.compress(LINES, mtime=0))],
    ids=["json", "text", "gzip"],
)
def test_parts_that_were_cut_inside_lines_are_joined_in_order(tmp_path, name, data):
    for number, start in enumerate(range(0, len(data), 4)):
        (tmp_path / f"{name}.{number}").write_bytes(data[start : start + 4])
    assert splits(f"data.path={tmp_path}") == {"train": TEXTS}
    (tmp_path / f"{name}.3").unlink()
    with pytest.raises(InputError, match="one of them is missing"):
        splits(f"data.path={tmp_path}")


def test_parts_that_are_whole_files_stay_apart(tmp_path):
    for number in range(3):
        (tmp_path / f"a.parquet.{number}").write_bytes(KEPT_AS["a.parquet"])
        (tmp_path / f"b.txt.{number}").write_text("x" * (number + 1))
    assert splits(f"data.path={tmp_path}") == {"train": [*TEXTS * 3, "x", "xx", "xxx"]}


def test_every_file_of_nested_folders_is_read_or_left_out_with_a_reason(tmp_path):
    files = {
        **{name: name for name in ("a.txt", "en/2024/b.txt", "valid/c.txt", "valid/d_test.txt")},
        **dict.fromkeys(("README.txt", "notes.md", "table.csv", ".git/e.txt"), "x"),
        **{"dataset_info.json": '{"splits": {}}', "out/tokens.json": "{}", "held/f.txt": "f"},
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "en/loop").symlink_to(tmp_path)
    (tmp_path / "gone.txt").symlink_to("nowhere")
    os.mkfifo(tmp_path / "pipe.txt")
    assert splits(f"data.path={tmp_path}") == {
        "train": ["a.txt", "en/2024/b.txt", "f"],
        "val": ["valid/c.txt"],
        "test": ["valid/d_test.txt"],
    }
    data = config(f"data.path={tmp_path}", f"data.val_path={tmp_path}/held")
    assert (read(data)["train"], read(data)["val"]) == (["a.txt", "en/2024/b.txt"], ["f"])
    reasons = {
        "README.txt": "describes the data",
        "notes.md": "only from .txt",
        "table.csv": "cannot read .csv",
        ".git": "hidden",
        "dataset_info.json": "no field 'text'",
        "out": "token folder",
        "held": "already read",
        "en/loop": "already read",
        "gone.txt": "broken link",
        "pipe.txt": "no regular file",
        "valid/c.txt": "data.val_path",
    }
    left_out = find_corpus_files(data).left_out
    assert left_out.keys() == {tmp_path / name for name in reasons}
    assert [name for name, why in reasons.items() if why not in left_out[tmp_path / name]] == []


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.jsonl.gz", gzip.compress(LINES)[:-9], "damaged or cut short"),
        ("a.jsonl.zst", zstd(LINES)[:-3], "damaged or cut short"),
        ("a.parquet", KEPT_AS["a.parquet"][:-1], "damaged or cut short"),
        ("a.parquet", table_bytes(pq.write_table, ["a", None]), "row 2: .*must be text, not null"),
        ("a.parquet", table_bytes(pq.write_table, [1]), "must be text, not int64"),
        ("a.json", b'[{"text": "a"}, {"body": "b"}]', "record 2: no field 'text'"),
        ("a.json", b'[{"text": "a"}', "expected ',' or ']', and found the end of the file"),
        ("a.jsonl", b'["a"]\n["b"]', "line 2: more follows the array"),
        ("a.json", b'{"data": [{"text": "a"}]}', "one JSON object, with no field 'text'"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_one_message(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        splits(f"data.path={tmp_path}")


def test_json_longer_than_the_buffer_reads_as_the_json_module_reads_it(monkeypatch):
    monkeypatch.setattr(json_records, "_BUFFER", 64)
    monkeypatch.setattr(text_records, "PART_CHARACTERS", 50)
    draw, field, agreed = random.Random(0), json_records.Field("text", "key"), 0
    for _ in range(5 * ROUNDS):
        text = "".join(draw.choices('ab "\\\n\té🙂', k=draw.randrange(200)))
        record = {"ids": [1.5, {"a": text}, True], "text": text, "last": None}
        sound = json.dumps([record], ensure_ascii=draw.random() < 0.5).encode()
        data = draw.choice((sound, mutated_bytes(sound, draw))).decode(errors="replace")
        try:
            expected = [one["text"].encode().decode() for one in json.loads(data)]
        except (ValueError, KeyError, TypeError, AttributeError):
            expected = None
        try:
            parts = list(json_records.json_records(io.StringIO(data), "a", field))
        except InputError:
            assert expected is None, data
        else:
            assert [record.text for record in text_records.whole_records(parts)] == expected, data
            assert max(len(part.text) for part in parts) <= 50
            agreed += 1
    assert 2 * ROUNDS < agreed < 5 * ROUNDS


@pytest.mark.slow
@pytest.mark.parametrize("name", KEPT_AS)
def test_a_mutated_file_gives_records_or_one_message(tmp_path, name):
    (file := tmp_path / name).touch()
    data, draw, refused = config(f"data.path={file}"), random.Random(0), 0
    for _ in range(ROUNDS):
        file.write_bytes(mutated_bytes(KEPT_AS[name], draw))
        try:
            read(data)
        except InputError as error:
            assert name in str(error) and "\n" not in str(error)
            refused += 1
    assert refused > ROUNDS // 10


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
        (b"// exported", "expected a value, and found '// exported'"),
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
