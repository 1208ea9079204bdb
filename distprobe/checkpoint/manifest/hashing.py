"""Hashes and measures a checkpoint's files and tensors, streamed on several threads."""

import hashlib
import math
import os
import sys
import threading
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from rich import progress as bars
from rich.console import Console

from distprobe.checkpoint.formats.stored import Checksum, StoredTensor
from distprobe.checkpoint.manifest.records import (
    MAX_JSON_KEYS,
    SKETCH,
    CheckpointRecord,
    FileRecord,
    TensorRecord,
)
from distprobe.checkpoint.problems import FAILS_CHECKSUM, Problem, collect_problems, corrupt
from distprobe.checkpoint.read.contents import Contents
from distprobe.checkpoint.read.roles import weight_keys
from distprobe.format.wording import some

MAX_THREADS = 8
# Large, because a thread waits for the GIL between reads.
_READ = 1 << 23

Advance = Callable[[int], None]


@contextmanager
def thread_pool(title: str, total: int) -> Iterator[tuple[ThreadPoolExecutor, Advance]]:
    """Yield a thread pool, and a function that adds finished bytes to the progress bar."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Two even on one core, so that reading overlaps with hashing.
    pool = ThreadPoolExecutor(min(MAX_THREADS, max(cores or 1, 2)))
    bar = bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    task, stopped = bar.add_task(title, total=total), threading.Event()

    def advance(done: int) -> None:
        # After Ctrl-C, a thread must not go on to the end of a large file.
        if stopped.is_set():
            raise KeyboardInterrupt
        bar.advance(task, done)

    if shown := sys.stderr.isatty():
        bar.start()
    try:
        yield pool, advance
    finally:
        stopped.set()
        pool.shutdown(cancel_futures=True)
        if shown:
            bar.stop()


def _hash_file(
    path: Path, checksums: Sequence[Checksum], advance: Advance
) -> tuple[int, str, list[Checksum]]:
    """A file's size and SHA-256, and the zip members in it whose CRC-32 is wrong."""
    digest, buffer, failed = hashlib.sha256(), np.empty(_READ, np.uint8).data, []
    with path.open("rb") as file:

        def read_to(end: float, check: bool = False) -> int:
            crc = 0
            while (left := end - file.tell()) > 0:
                if not (size := file.readinto(buffer[: int(min(left, _READ))])):
                    break
                digest.update(buffer[:size])
                crc = zlib.crc32(buffer[:size], crc) if check else 0
                advance(size)
            return crc

        for checksum in sorted(checksums, key=lambda checksum: checksum.offset):
            if checksum.offset >= file.tell():
                read_to(checksum.offset)
                if read_to(checksum.offset + checksum.length, check=True) != checksum.crc:
                    failed.append(checksum)
        read_to(math.inf)
        return file.tell(), digest.hexdigest(), failed


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def _measure(stored: StoredTensor, advance: Advance) -> TensorRecord:
    # Imported here so that a file with no sound header is refused without waiting for torch.
    import torch

    from distprobe.checkpoint.read.stream import chunks, torch_dtype
    from distprobe.stats import Piece, Region, StatsOptions, combine, measure

    options, numel = StatsOptions(histogram=False, sketch=SKETCH), math.prod(stored.shape)
    digest, parts, start = hashlib.sha256(), [], 0
    for chunk in chunks(stored):
        digest.update(chunk.view(torch.uint8).numpy().data)
        parts.append(measure(Piece(chunk, Region((numel,), (((start, len(chunk)),),))), options))
        start += len(chunk)
        advance(chunk.nbytes)
    stats = combine(parts or [measure(Piece(torch.empty(0, dtype=torch_dtype(stored))), options)])
    with np.errstate(over="ignore"):
        sketch = np.array(stats.sketch, np.float32)
    record = TensorRecord(
        name=stored.name,
        file=stored.file,
        part=stored.part,
        weight=None,
        dtype=stored.encoding.name if stored.encoding else stored.dtype,
        shape=stored.shape,
        n_nan=stats.n_nan,
        n_inf=stats.n_inf,
        l2=_finite(stats.l2),
        min=_finite(stats.min),
        max=_finite(stats.max),
        sha256=digest.hexdigest(),
        fingerprint=stats.fingerprint,
        # Nine digits keep a float32 exactly.
        sketch=tuple(float(f"{x:.9g}") for x in sketch) if np.isfinite(sketch).all() else None,
        piece=stored.place is not None,
    )
    if stored.packed:
        return replace(
            record, packed=True, n_nan=0, n_inf=0, l2=None, min=None, max=None, sketch=None
        )
    return record


def _checksum_problems(
    file: str, failed: list[Checksum], tensors: list[StoredTensor]
) -> list[Problem]:
    problems = []
    for checksum in failed[:100]:
        names = [
            tensor.name
            for tensor in tensors
            for block in tensor.blocks
            if block.source == checksum.source
            and checksum.offset <= block.offset < checksum.offset + checksum.length
        ]
        what = f"the data of {some(names)}" if names else "a record"
        error = corrupt(f"{what} {FAILS_CHECKSUM}")
        problems.append(replace(error.at(file), tensor=names[0] if names else None))
    return problems


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0


def hash_checkpoint(contents: Contents, label: str) -> CheckpointRecord:
    """Read every file and tensor. The record's problems include the checksums that fail."""
    distinct = {tensor.identity: tensor for tensor in reversed(contents.tensors)}
    in_file, checksums = defaultdict(list), defaultdict(list)
    for tensor in reversed(distinct.values()):
        in_file[tensor.file].append(tensor)
    for checksum in contents.checksums:
        checksums[checksum.source].append(checksum)
    total = sum(map(_size, contents.files.values())) + sum(t.nbytes for t in distinct.values())
    problems = list(contents.problems)
    files, tensors = [], []
    with thread_pool(f"hashing {label!r}", total) as (pool, advance):
        # A file's tensors are queued right after it, so that one read from disk serves both.
        hashed: dict[str, Future[Any]] = {}
        measured: dict[Any, Future[TensorRecord]] = {}
        for name, path in contents.files.items():
            hashed[name] = pool.submit(_hash_file, path, checksums[path], advance)
            measured |= {t.identity: pool.submit(_measure, t, advance) for t in in_file[name]}
        for name, future in hashed.items():
            with collect_problems(problems, name):
                size, sha256, failed = future.result()
                record = FileRecord(name, size, sha256, contents.formats.get(name))
                if (keys := contents.json_keys.get(name)) is not None:
                    shown = tuple(keys[:MAX_JSON_KEYS])
                    record = replace(record, json_keys=shown, n_json_keys=len(keys))
                files.append(record)
                problems += _checksum_problems(name, failed, contents.tensors)
        for tensor, weight in zip(contents.tensors, weight_keys(contents.tensors), strict=True):
            with collect_problems(problems, tensor.file):
                first = measured[tensor.identity].result()
                tied = first.name != tensor.name and first.part == tensor.part and tensor.nbytes
                own = {"name": tensor.name, "file": tensor.file, "part": tensor.part}
                tied_to = first.name if tied else None
                tensors.append(replace(first, **own, weight=weight, tied_to=tied_to))  # type: ignore[arg-type]
    return CheckpointRecord(
        *(label, str(contents.path), True, str(contents.root)),
        files=tuple(files),
        tensors=tuple(sorted(tensors, key=lambda tensor: (tensor.part, tensor.name))),
        problems=tuple(dict.fromkeys(problems)),
    )
