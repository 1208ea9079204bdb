"""Opens one file of a corpus, however it is compressed, and reads its records."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, TextIO

import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.format.errors import InputError
from distprobe.workload.data.json_records import Field, json_records
from distprobe.workload.data.text_records import (
    NOT_TEXT,
    PART_CHARACTERS,
    UNREADABLE,
    TextRecord,
    in_parts,
)

Kind = Literal["text", "json", "parquet", "arrow"]

# What `split` and its like add to a name: `.00`, `.part1`, `.aa`.
PART_SUFFIX = re.compile(r"(?<=\w)[._-](?:part[._-]?)?(\d+|a[a-z])$")
_KNOWN_SUFFIX = re.compile(
    r"\.(jsonl|ndjson|json|txt|text|raw|tokens|parquet|arrow|csv|tsv|zip|tar|tgz|bin|npy|xlsx)"
    r"([._-](part[._-]?)?(\d+|a[a-z])|\.(gz|gzip|zst|zstd|bz2|xz))*$",
    re.I,
)
_KINDS: dict[str, Kind] = {
    **dict.fromkeys(("jsonl", "ndjson", "json"), "json"),
    **dict.fromkeys(("txt", "text", "raw", "tokens"), "text"),
    "parquet": "parquet",
    "arrow": "arrow",
}
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    # pzstd starts with a frame that decoders skip.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: pa.CompressedInputStream(
        file, "zstd"
    ),
    rb"BZh[1-9](1AY|\x17rE)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"([^"\\\n]|\\.)*"\s*:')
_ROWS_PER_BATCH = 64


class UnknownFormat(InputError):
    """Raised for a file that is none of the formats of a corpus."""


@dataclass(frozen=True)
class DataFile:
    """A file, or the parts that one file was cut into at arbitrary bytes."""

    paths: tuple[Path, ...]
    kind: Kind

    def __str__(self) -> str:
        return _name(self.paths)


def _name(paths: tuple[Path, ...]) -> str:
    return f"{paths[0]} to {paths[-1].name}" if paths[1:] else str(paths[0])


class _Concatenated(io.RawIOBase):
    """Files read one after the other, as `cat` does."""

    def __init__(self, paths: tuple[Path, ...]) -> None:
        self._file: Any = io.BytesIO()
        self._paths = iter(paths)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (size := self._file.readinto(buffer)) and (path := next(self._paths, None)):
            self._file.close()
            self._file = path.open("rb")
        return size

    def close(self) -> None:
        self._file.close()
        super().close()


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn a failure of the disk, a decompressor or pyarrow into one message."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{name}: {NOT_TEXT}") from None
    except MemoryError:
        raise InputError(
            f"{name} is damaged, or has a batch of rows too large for memory"
        ) from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if reason := getattr(error, "strerror", None):
            raise InputError(f"cannot read {name}: {reason}") from None
        reason = repr(str(error).strip().partition("\n")[0][:150])
        raise InputError(f"{name} is damaged or cut short ({reason}); restore it") from None


@contextmanager
def _open_bytes(paths: tuple[Path, ...]) -> Iterator["io.BufferedReader[Any]"]:
    with _reading(_name(paths)), ExitStack() as stack:
        file = stack.enter_context(io.BufferedReader(_Concatenated(paths), 1 << 16))
        for magic, decompressing in _DECOMPRESSORS.items():
            if re.match(magic, file.peek(8)):
                file = stack.enter_context(io.BufferedReader(decompressing(file), 1 << 16))
                break
        yield file


@contextmanager
def open_data_text(paths: tuple[Path, ...]) -> Iterator[TextIO]:
    """Decompressed UTF-8, UTF-16 or UTF-32 text, with the BOM dropped and lines ending in `\\n`."""
    with _open_bytes(paths) as file:
        encoding = json.detect_encoding(file.peek(4)[:4])
        yield io.TextIOWrapper(file, encoding, errors="surrogateescape")


def split_suffix(name: str) -> tuple[str, str | None]:
    """A name's stem and its format's suffix: ('a', 'jsonl') for `a.jsonl.00.gz`."""
    found = _KNOWN_SUFFIX.search(name)
    return (name[: found.start()], found[1].lower()) if found else (name, None)


def find_kind(paths: tuple[Path, ...]) -> Kind | None:
    """A file's format, by its first bytes and its name. None if neither tells."""
    stem, suffix = split_suffix(paths[0].name)
    with _open_bytes(paths) as file:
        head = file.peek(4096)[:4096]
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{paths[0]} is a Git LFS pointer; run 'git lfs pull'")
    if re.match(rb"PAR1[\x00-\x1f]|ARROW1\0\0", head):
        return "parquet" if head.startswith(b"PAR1") else "arrow"
    if suffix and suffix not in _KINDS:
        raise UnknownFormat(f"cannot read .{suffix} files; give plain text, JSON or Parquet")
    # Windows adds .txt to the name of a file that it does not know.
    if suffix and not (suffix == "txt" and split_suffix(stem)[1] in ("jsonl", "ndjson", "json")):
        return _KINDS[suffix]
    text = head.decode(json.detect_encoding(head[:4]), errors="replace")
    return "json" if _JSON_START.match(text) else "text" if suffix else None


def data_file(path: Path) -> DataFile:
    """A file that the user named. It is plain text unless it is seen to be something else."""
    try:
        return DataFile((path,), find_kind((path,)) or "text")
    except UnknownFormat as error:
        raise InputError(f"{path}: {error}") from None


def _line_fragments(file: TextIO, fragment: str, where: str) -> Iterator[str]:
    """The line that begins with `fragment`, without its line ending."""
    while fragment:
        if UNREADABLE.search(fragment):
            raise InputError(f"{where}: {NOT_TEXT}")
        yield fragment.removesuffix("\n")
        fragment = "" if fragment.endswith("\n") else file.readline(PART_CHARACTERS)


def _lines(file: TextIO, name: str) -> Iterator[TextRecord]:
    """The lines that are not blank."""
    for number, start in enumerate(iter(lambda: file.readline(PART_CHARACTERS), ""), 1):
        # Joining files leaves their byte order marks at the starts of lines.
        start, where = start.removeprefix("\ufeff"), f"{name}, line {number}"
        if start.strip() or (len(start) >= PART_CHARACTERS - 1 and not start.endswith("\n")):
            yield from in_parts(_line_fragments(file, start, where), where)


def _joined_lines(lines: Iterator[TextRecord]) -> Iterator[str]:
    separator = ""
    for part in lines:
        yield separator + part.text
        separator = "" if part.continues else "\n"


def _batches(source: DataFile, field: Field) -> Iterator[pa.RecordBatch]:
    """A table's rows, a few at a time. Only the text column of a Parquet file is read."""
    if source.paths[1:]:
        raise InputError(f"{source}: a table cannot be read in parts; join them with cat")
    with source.paths[0].open("rb") as file:
        if source.kind == "parquet":
            table = pq.ParquetFile(
                file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            schema = table.schema_arrow
            batches = table.iter_batches(_ROWS_PER_BATCH, columns=[field.name], use_threads=False)
        elif file.peek(6).startswith(b"ARROW1"):
            schema = (table := pa.ipc.open_file(file)).schema
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            schema = (batches := pa.ipc.open_stream(file)).schema
        if schema.names.count(field.name) != 1:
            raise field.missing(str(source), schema.names)
        yield from batches


def _table_records(source: DataFile, field: Field) -> Iterator[TextRecord]:
    number, name = 0, str(source)
    with _reading(name):
        for batch in _batches(source, field):
            column = batch.column(field.name)
            column.validate(full=True)
            values = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
            if not re.fullmatch(r"(large_)?(string|binary)(_view)?", str(values)):
                raise field.not_text(name, str(values))
            for cell in column:
                where = f"{name}, row {(number := number + 1)}"
                if (text := cell.as_py()) is None:
                    raise field.not_text(where, "null")
                yield from in_parts([text.decode() if isinstance(text, bytes) else text], where)


def read_records(source: DataFile, field: Field, unit: str = "line") -> Iterator[TextRecord]:
    """A file's records. In plain text, a record is each `line` or the whole `file`."""
    if source.kind in ("parquet", "arrow"):
        yield from _table_records(source, field)
        return
    with open_data_text(source.paths) as file:
        if source.kind == "json":
            yield from json_records(file, str(source), field)
        elif unit == "line":
            yield from _lines(file, str(source))
        elif first := next(fragments := _joined_lines(_lines(file, str(source))), ""):
            yield from in_parts(chain([first], fragments), str(source))
