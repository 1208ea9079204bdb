"""Which files lie under shards/, what each holds, and which cannot be used."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.analysis.database import select_files
from distprobe.format.digest import sha256_of
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder
from distprobe.format.schema import SHARDS, STATISTICS
from distprobe.format.version import RUN_ID_KEY, VERSION_KEY, check_version

# With one of these missing from one file, a sum would quietly leave that file out.
_REQUIRED = {"attempt", "rank", "step", "kind", "name", "layout"} | {
    field.name for field in STATISTICS if pa.types.is_primitive(field.type)
}


class Span(NamedTuple):
    """The rows of one rank and attempt in one file."""

    attempt: int
    rank: int
    first_step: int
    last_step: int
    rows: int


@dataclass(frozen=True)
class ShardFile:
    """One file. `path` is relative to shards/. A file with a `problem`, or a copy, is not read."""

    path: str
    size: int
    mtime_ns: int
    columns: tuple[str, ...] = ()
    spans: tuple[Span, ...] = ()
    problem: str = ""
    copy_of: str = ""

    @property
    def usable(self) -> bool:
        return bool(self.spans) and not self.problem and not self.copy_of

    def holds(self, attempt: int, first_step: int, last_step: int) -> bool:
        """Whether the file may have rows of these steps, ends included."""
        return self.usable and any(
            span.attempt == attempt
            and span.first_step <= last_step
            and first_step <= span.last_step
            for span in self.spans
        )


def _entries(folder: str, seen: set[str]) -> Iterator[os.DirEntry[str]]:
    if (real := os.path.realpath(folder)) in seen:
        return
    seen.add(real)
    try:
        with os.scandir(folder) as listing:
            entries = sorted((e for e in listing if e.name[0] != "."), key=attrgetter("name"))
    except FileNotFoundError:
        return
    except OSError as error:
        raise InputError(f"cannot list {error.filename}: {error.strerror}") from None
    yield from (entry for entry in entries if not entry.is_dir())
    for entry in filter(os.DirEntry.is_dir, entries):
        yield from _entries(entry.path, seen)


def list_files(top: Path) -> Iterator[Path]:
    """The files under `top`, but not the hidden ones, which writers have not finished."""
    return (Path(entry.path) for entry in _entries(str(top), set()))


def check_footer(file: pq.ParquetFile, path: Path, run_id: str) -> bool:
    """Whether distprobe wrote `file`. Refuses one of another run or of a later format."""
    footer = file.metadata.metadata or {}
    if not footer.get(VERSION_KEY, b"").isdigit():
        return False
    check_version(int(footer[VERSION_KEY]), path)
    if (found := footer.get(RUN_ID_KEY, b"").decode(errors="replace")) != run_id:
        raise InputError(
            f"{path} belongs to run {found}, and this is run {run_id}; move it out of the folder"
        )
    return True


def integers(column: pa.ChunkedArray) -> np.ndarray:
    """A column with no nulls, as int64."""
    # Arrow's own to_numpy() imports pandas, which takes longer than a small merge.
    array = column.combine_chunks().cast(pa.int64())
    return np.frombuffer(array.buffers()[1], np.int64)[array.offset : array.offset + len(array)]


def _spans(table: pa.Table) -> Iterator[Span]:
    attempts, ranks, steps = (integers(table[name]) for name in ("attempt", "rank", "step"))
    owners = attempts << 32 | ranks
    for owner in np.unique(owners).tolist():
        own = steps[owners == owner]
        yield Span(owner >> 32, owner & 0xFFFFFFFF, int(own.min()), int(own.max()), len(own))


@cache
def _shared(columns: tuple[str, ...]) -> tuple[str, ...]:
    """One copy of the names for all files, which can be a million."""
    return columns


def _inspect_shard(entry: ShardFile, folder: RunFolder) -> ShardFile:
    path = folder.shards / entry.path
    if not entry.size:
        return replace(entry, problem="is empty")
    try:
        with path.open("rb") as handle:
            file = pq.ParquetFile(handle)
            columns = _shared(tuple(file.schema_arrow.names))
            if not check_footer(file, path, folder.run_id) or _REQUIRED - set(columns):
                return replace(entry, problem="is Parquet, but not a distprobe shard")
            table = file.read(["attempt", "rank", "step"], use_threads=False)
            if any(column.null_count for column in table.columns):
                return replace(entry, problem="has rows with no attempt, rank or step")
            return replace(entry, columns=columns, spans=tuple(_spans(table)) if table else ())
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (OSError, ValueError, pa.ArrowException):
        return replace(entry, problem="is cut short, damaged or not Parquet")


def _mark_copies(files: list[ShardFile], folder: RunFolder) -> Iterator[ShardFile]:
    alike = defaultdict(list)
    for file in files:
        alike[file.size, file.spans].append(file)
    for group in alike.values():
        originals: dict[str, str] = {}
        for file in group:
            original = file.path
            if len(group) > 1 and file.spans and not file.problem:
                original = originals.setdefault(sha256_of(folder.shards / file.path), file.path)
            copy_of = "" if original == file.path else original
            yield file if copy_of == file.copy_of else replace(file, copy_of=copy_of)


def take_inventory(folder: RunFolder, known: list[ShardFile]) -> list[ShardFile]:
    """The run's shard files, by path. Those that are `known` and unchanged are not opened."""
    # A file that would not open is tried again: the fault may have been the file system's.
    readable = {file.path: file for file in known if file.spans}
    files = []
    # This runs for every file at every look, which is why it makes no `Path`.
    start = len(str(folder.shards)) + 1
    for entry in _entries(str(folder.shards), set()):
        try:
            status = entry.stat()
        except OSError:
            status = entry.stat(follow_symlinks=False)
        path, stamp = entry.path[start:], (status.st_size, status.st_mtime_ns)
        if (old := readable.get(path)) and (old.size, old.mtime_ns) == stamp:
            files.append(old)
        else:
            files.append(_inspect_shard(ShardFile(path, *stamp), folder))
    if sorted(files, key=attrgetter("path")) != known:
        files = list(_mark_copies(files, folder))
    return sorted(files, key=attrgetter("path"))


def spans_by_attempt(files: Iterable[ShardFile]) -> defaultdict[int, list[Span]]:
    """What the usable `files` hold of each attempt."""
    spans = defaultdict(list)
    for file in files:
        for span in file.spans if file.usable else ():
            spans[span.attempt].append(span)
    return spans


def select_shards(folder: RunFolder, files: Iterable[ShardFile], *, row_id: bool = False) -> str:
    """A query for the rows of the usable `files`; `row_id` adds a number that tells them apart."""
    groups: dict[Sequence[str], list[Path]] = defaultdict(list)
    for file in files:
        if file.usable:
            groups[file.columns].append(folder.shards / file.path)
    # One scan for each set of columns: union_by_name would hold every file's footer in memory.
    queries, before = [], 0
    for columns, paths in (groups or {(): []}).items():
        number = f", ((file_index::BIGINT + {before}) << 32) + file_row_number AS row_id"
        queries.append(select_files(paths, columns, SHARDS, number if row_id else ""))
        before += len(paths)
    return " UNION ALL BY NAME ".join(f"({query})" for query in queries)
