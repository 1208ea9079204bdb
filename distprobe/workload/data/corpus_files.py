"""Finds the files of a corpus, sorts them into splits, and says why any other is left out."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from distprobe.format.errors import InputError
from distprobe.format.wording import count
from distprobe.workload.config import DataConfig
from distprobe.workload.data.data_files import (
    PART_SUFFIX,
    DataFile,
    UnknownFormat,
    data_file,
    find_kind,
    open_data_text,
    split_suffix,
)
from distprobe.workload.data.json_records import Field, is_lone_object_without

_SPLIT = re.compile(r"(?<![a-z])(?:(train)(?:ing)?|(val|dev)(?:id|idation)?|(test))(?![a-z])")
_DOCUMENTATION = re.compile(r"readme|licen[sc]e|notice|(sha\d+|md5)sums?", re.I)
# A folder that holds one of these was written by distprobe.
_OWN_FOLDERS = {"tokens.json": "a token folder", "run.json": "a run's folder"}


@dataclass
class CorpusFiles:
    splits: dict[str, list[DataFile]] = field(default_factory=dict)
    # Each file or folder that is not read, with the reason.
    left_out: dict[Path, str] = field(default_factory=dict)

    def left_out_lines(self) -> list[str]:
        lines = [f"left out {path}: {reason}" for path, reason in sorted(self.left_out.items())]
        return [line if line.isprintable() else ascii(line)[1:-1] for line in lines]


def text_field(data: DataConfig) -> Field:
    return Field(data.text_field, "data.text_field")


def _walk(folder: Path, seen: dict[Path, Path], left_out: dict[Path, str]) -> Iterator[Path]:
    """The files under `folder`, in order. `seen` has the first name of each file and folder."""
    try:
        children = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"cannot read {folder}: {error.strerror}") from None
    for path in children:
        if path.name.startswith(".") or path.name == "__MACOSX":
            left_out[path] = "it is hidden"
        elif not (path.is_file() or path.is_dir()):
            left_out[path] = "it is a broken link, or no regular file"
        elif (first := seen.setdefault(path.resolve(), path)) is not path:
            left_out[path] = f"it is already read as {first}"
        elif path.is_file():
            yield path
        elif own := [what for name, what in _OWN_FOLDERS.items() if (path / name).is_file()]:
            left_out[path] = f"it is {own[0]}"
        else:
            yield from _walk(path, seen, left_out)


def _part_number(path: Path) -> int:
    found = PART_SUFFIX.search(path.name)
    assert found
    return int(found[1]) if found[1].isdigit() else ord(found[1][1])


def _ends_a_line_or_table(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - 6, 0))
        return file.read().endswith((b"\n", b"PAR1", b"ARROW1"))


def _was_cut_by_size(parts: list[Path]) -> bool:
    """Whether the parts look like the output of `split -b`, which cuts inside lines."""
    *sizes, last = (path.stat().st_size for path in parts)
    alike = len(set(sizes)) == 1 and last <= sizes[0]
    return alike and not all(map(_ends_a_line_or_table, parts[:-1]))


def _with_parts_joined(paths: list[Path]) -> Iterator[tuple[Path, ...]]:
    """Each file alone, but together the numbered parts that only make sense as one file."""
    groups = defaultdict(list)
    for path in paths:
        whole = path.with_name(PART_SUFFIX.sub("", path.name))
        is_part = whole != path and split_suffix(whole.name)[1] is not None
        groups[whole if is_part else path, is_part].append(path)
    for (whole, is_part), parts in groups.items():
        if is_part:
            parts.sort(key=_part_number)
        if not _was_cut_by_size(parts):
            yield from ((path,) for path in parts)
        elif _part_number(parts[-1]) - _part_number(parts[0]) != len(parts) - 1:
            raise InputError(f"{whole} was cut into parts, and one of them is missing; restore it")
        else:
            yield tuple(parts)


def _as_data(paths: tuple[Path, ...], text: Field) -> DataFile | str:
    """A file that was found in a folder, or the reason to leave it out."""
    stem, suffix = split_suffix(paths[0].name)
    if _DOCUMENTATION.fullmatch(stem.partition(".")[0]):
        return "it describes the data"
    try:
        kind = find_kind(paths)
    except UnknownFormat as error:
        return str(error)
    if kind is None:
        return "it is not JSON, Parquet or Arrow, and plain text is read only from .txt files"
    if kind == "json" and suffix not in ("jsonl", "ndjson"):
        with open_data_text(paths) as file:
            if is_lone_object_without(file, text):
                return f"it is one JSON object, with no field {text.name!r} ({text.key})"
    return DataFile(paths, kind)


def _files_at(
    path: Path, text: Field, seen: dict[Path, Path], left_out: dict[Path, str]
) -> list[DataFile]:
    seen.setdefault(path.resolve(), path)
    if not path.is_dir():
        return [data_file(path)]
    files, skipped = [], dict[Path, str]()
    try:
        for paths in _with_parts_joined(list(_walk(path, seen, skipped))):
            if isinstance(found := _as_data(paths, text), DataFile):
                files.append(found)
            else:
                skipped |= dict.fromkeys(paths, found)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
    if not files:
        lines = CorpusFiles(left_out=skipped).left_out_lines()
        more = [f"and {count(len(lines) - 10, 'more file')}"] if lines[10:] else []
        message = f"{path} has no text, JSON or Parquet files, and is not a token folder"
        raise InputError("\n  ".join([message, *lines[:10], *more]))
    left_out |= skipped
    return files


def _split_name(relative: Path) -> str:
    """The split that a file's name gives, or else the nearest of its folders."""
    for name in reversed(relative.parts):
        if found := _SPLIT.search(name.lower()):
            return "train" if found[1] else "val" if found[2] else "test"
    return "train"


def find_corpus_files(data: DataConfig) -> CorpusFiles:
    """The files under `data.path` and `data.val_path`."""
    corpus, seen = CorpusFiles(), dict[Path, Path]()
    if data.val_path:
        # Found first, so that files that lie inside data.path are not also trained on.
        corpus.splits["val"] = _files_at(data.val_path, text_field(data), seen, corpus.left_out)
        if data.path and data.path.resolve().is_relative_to(data.val_path.resolve()):
            seen.clear()
    if data.path:
        for file in _files_at(data.path, text_field(data), seen, corpus.left_out):
            name = _split_name(file.paths[0].relative_to(data.path))
            if name == "val" and data.val_path:
                corpus.left_out |= dict.fromkeys(file.paths, "data.val_path takes its place")
            else:
                corpus.splits.setdefault(name, []).append(file)
    return corpus
