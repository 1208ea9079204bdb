"""Text records, streamed from plain text, JSONL or the prose that ships with Python."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from distprobe.format.errors import InputError, suggest
from distprobe.format.text import open_text
from distprobe.workload.config import DataConfig

_JSONL = (".jsonl", ".ndjson", ".json")
_NOT_TEXT = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".bin", ".npy", ".xlsx")
_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val|dev)(?:id|idation)?|(test))(?![a-z])")
# What a bad byte is read as, what JSON can smuggle in as an escape, and the mark of a binary file.
_UNREADABLE = re.compile("[\ud800-\udfff\0]")


class TextRecord(NamedTuple):
    text: str
    where: str


# A split can be read any number of times.
Split = Callable[[], Iterator[TextRecord]]


def _lines(path: Path) -> Iterator[TextRecord]:
    """The lines that are not blank."""
    number = 0
    advice = "not valid text; save the file as UTF-8"
    with open_text(path, errors="surrogateescape") as file:
        try:
            for number, line in enumerate(file, 1):
                if _UNREADABLE.search(line):
                    raise InputError(f"{path}, line {number}: {advice}")
                # Joining files leaves their byte order marks at the starts of lines.
                if (text := line.rstrip("\n").removeprefix("\ufeff")).strip():
                    yield TextRecord(text, f"{path}, line {number}")
        except UnicodeDecodeError:
            raise InputError(f"{path}, at or after line {number + 1}: {advice}") from None


def _field(line: TextRecord, field: str, key: str) -> str:
    try:
        value = json.loads(line.text)
    except (ValueError, RecursionError) as error:
        reason = getattr(error, "msg", "too long or too deeply nested")
        raise InputError(
            f"{line.where}: not valid JSON ({reason}); JSONL has one whole object on each line"
        ) from None
    if not isinstance(value, dict):
        raise InputError(f'{line.where}: expected an object such as {{"{field}": "..."}}')
    if field not in value:
        names = ", ".join(map(repr, list(value)[:30])) or "none"
        hint = suggest(field, value) or f"; set {key}"
        raise InputError(f"{line.where}: no field {field!r} ({key}); its fields are {names}{hint}")
    text = value[field]
    if not isinstance(text, str):
        raise InputError(f"{line.where}: {field!r} must be text, not {json.dumps(text)[:40]}")
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{line.where}: {field!r} holds half of a surrogate pair; remove it")
    return text


def read_records(path: Path, field: str, key: str, unit: str = "line") -> Iterator[TextRecord]:
    """One file's records. `field` is read from JSONL, and `key` is the setting that names it."""
    suffix = path.suffix.lower()
    if suffix in _NOT_TEXT:
        raise InputError(f"{path}: cannot read {suffix} files; give plain text or JSONL")
    if suffix in _JSONL:
        yield from (TextRecord(_field(line, field, key), line.where) for line in _lines(path))
    elif unit == "line":
        yield from _lines(path)
    elif text := "\n".join(line.text for line in _lines(path)):
        yield TextRecord(text, str(path))


def _prose() -> Iterator[TextRecord]:
    """The language reference behind `help()`, a topic to a record, with its layout taken out."""
    from pydoc_data.topics import topics

    for name, topic in sorted(topics.items()):
        paragraphs = (
            " ".join(re.sub(r"[-=*~+|]{4,}", " ", p).split()) for p in topic.split("\n\n")
        )
        yield TextRecord("\n".join(filter(None, paragraphs)), f"the built-in topic {name!r}")


def _files(paths: Sequence[Path], data: DataConfig) -> Iterator[TextRecord]:
    for path in paths:
        yield from read_records(path, data.text_field, "data.text_field", data.text_record)


def _listed(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    paths = sorted(p for p in path.glob("[!.]*") if p.suffix.lower() in (".txt", *_JSONL[:2]))
    if not paths:
        raise InputError(f"{path} has no .txt or .jsonl files, and is not a token folder")
    return paths


def _held_out(records: Split, fraction: float, *, wanted: bool) -> Iterator[TextRecord]:
    """An evenly spread `fraction` of the records, or the others."""
    for index, record in enumerate(records()):
        if (int((index + 1) * fraction) > int(index * fraction)) == wanted:
            yield record


def _split_name(path: Path) -> str:
    found = _SPLIT.search(path.stem.lower())
    return "train" if not found or found[1] else "val" if found[2] else "test"


def corpus_splits(data: DataConfig, *, hold_out: bool = True) -> dict[str, Split]:
    """The corpus by split: `train`, and maybe `val` and `test`."""
    paths: dict[str, list[Path]] = {}
    if data.path:
        for path in _listed(data.path):
            paths.setdefault(_split_name(path) if data.path.is_dir() else "train", []).append(path)
    if data.val_path:
        paths["val"] = _listed(data.val_path)
    splits: dict[str, Split] = {} if data.path else {"train": _prose}
    splits |= {name: partial(_files, files, data) for name, files in paths.items()}
    if hold_out and list(splits) == ["train"]:
        part = partial(_held_out, splits["train"], data.val_fraction)
        splits = {"train": partial(part, wanted=False), "val": partial(part, wanted=True)}
    return {name: splits[name] for name in ("train", "val", "test") if name in splits}
