"""The merge step's check of a run's checkpoints against the weights that the ranks held."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import datetime, timezone
from functools import cache, partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from distprobe.checkpoint.live.exports import Form, as_held
from distprobe.checkpoint.live.held import FirstSteps, Live, live_tensors
from distprobe.checkpoint.live.saves import Save, find_saves
from distprobe.checkpoint.live.verdicts import Verdict, judge_tensors
from distprobe.checkpoint.manifest.hashing import hash_checkpoint
from distprobe.checkpoint.manifest.records import (
    CheckpointRecord,
    manifest_json,
    read_manifest,
)
from distprobe.checkpoint.read.contents import Contents, open_checkpoint
from distprobe.checkpoint.read.index import shard_set
from distprobe.checkpoint.read.listing import list_files
from distprobe.checkpoint.read.stream import chunks
from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import read_ranks
from distprobe.format.checked_files import (
    GONE,
    SAVED_AGAIN,
    CheckedFile,
    CheckedFiles,
    as_footer,
    file_status,
    read_checked_files,
)
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder
from distprobe.format.schema import CHECKPOINTS
from distprobe.format.version import footer
from distprobe.format.wording import count, some
from distprobe.stats import Piece, Region, StatsOptions, measure

_Row = dict[str, Any]
_Save = tuple[str, int, int]
_UNFINISHED = "its asynchronous save had not finished when the probe last wrote its record"


def _as_utf8(text: str) -> str:
    """Parquet holds UTF-8 only, and a file's name may be any bytes."""
    return text.encode(errors="backslashreplace").decode()


def _earlier_check(
    folder: RunFolder,
) -> tuple[dict[_Save, list[_Row]], dict[str, tuple[CheckedFile, ...]]]:
    """The rows that the last merge wrote, and the files that it read."""
    rows, checked = defaultdict(list), {}
    unreadable = suppress(OSError, pa.ArrowException, KeyError, ValueError)
    with unreadable, folder.checkpoint_table.open("rb") as file:
        table = pq.ParquetFile(file)
        for row in table.read().to_pylist():
            label, *_ = row.get("saved_as") or [row["checkpoint"]]
            rows[label, row["attempt"], row["step"]].append(row)
        checked = read_checked_files(table, folder.root)
    return rows, checked


def _write_manifest(folder: RunFolder, record: CheckpointRecord) -> None:
    slug = re.sub(r"[^A-Za-z0-9_=-]+", "-", record.label).strip("-")[-80:].lstrip("-")
    digest = hashlib.sha256(os.fsencode(record.label)).hexdigest()[:8]
    path = folder.manifests / f"{slug or 'checkpoint'}-{digest}.json"
    folder.manifests.mkdir(exist_ok=True)
    # The manifest from before a change is the only evidence of what the files were.
    with suppress(InputError, OSError):
        if read_manifest(path)[0].files != record.files:
            path.replace(path.with_suffix(".previous"))
    with atomic_path(path) as temporary:
        temporary.write_text(manifest_json([record]), encoding="utf-8")


def _open(folder: RunFolder, save: Save) -> Contents | None:
    """The save's files, or None if they are gone."""
    path = folder.root / save.path
    if not os.path.lexists(path):
        return None
    others = []
    if (written := save.files) is not None and path.is_dir():
        # A model's folder often holds older checkpoints and logs too.
        own = {Path(file) for file in written}
        sets = {Path(shard_set(file)) for file in written} - own
        # With a variant such as fp16, the index is model.safetensors.index.fp16.json.
        own |= {
            index.relative_to(path)
            for whole in sets
            for index in (path / whole.parent).glob("*.index*.json")
            if sorted(index.name.split(".")) == sorted([*whole.name.split("."), "index", "json"])
        }
        others = [
            file
            for name, file in list_files(path).files.items()
            if own.isdisjoint((Path(name), *Path(name).parents))
        ]
    contents = open_checkpoint(path, without=others)
    if others:
        names = {str(file.relative_to(contents.root)) for file in others}
        contents.problems = [p for p in contents.problems if p.path not in names]
    return contents if contents.files or contents.problems else None


def _hash(
    folder: RunFolder, label: str, contents: Contents
) -> tuple[CheckpointRecord, tuple[CheckedFile, ...]]:
    """Hash the checkpoint again, even if its sizes and times are unchanged.

    Returns its record, and its files of tensors.
    """
    path = folder.root / label
    statuses = {name: file_status(file) for name, file in contents.files.items()}
    record = hash_checkpoint(contents, label)
    root = Path(label) / os.path.relpath(record.root, path) if path.is_dir() else Path(label).parent
    files = tuple(
        CheckedFile(str(root / file.path), file.sha256, statuses[file.path])
        for file in record.files
        if file.format not in (None, "json")
    )
    return replace(record, path=label, root=str(root)), files


def _was_pruned(record: CheckpointRecord, earlier: list[_Row]) -> bool:
    """True if the files of tensors that an earlier merge read were deleted since."""
    remaining = {row.get("file") for row in earlier} & {file.path for file in record.files}
    return bool(earlier) and not (record.tensors or record.problems or remaining)


def _judge(
    contents: Contents, record: CheckpointRecord, live: Live
) -> tuple[list[Verdict], set[str]]:
    """`judge_tensors`, with the means to read a tensor again in another form or place."""
    named = {(tensor.part, tensor.name): tensor for tensor in contents.tensors}
    options = StatsOptions(histogram=False, sketch=0)

    def fingerprint(number: int, start: int, form: Form | None) -> int:
        stored, total = named[record.tensors[number].part, record.tensors[number].name], 0
        for chunk in chunks(stored.transposed() if form and form.transposed else stored):
            values = chunk.to(getattr(torch, form.dtype)) if form else chunk
            region = Region((start + len(chunk),), (((start, len(chunk)),),))
            total += int(measure(Piece(values, region), options).fingerprint, 16)
            start += len(chunk)
        return total % 2**64

    everything = [one for held in live.values() for one in held]
    tensors = as_held(record.tensors, everything, lambda n, form: f"{fingerprint(n, 0, form):016x}")
    return judge_tensors(tensors, live, cache(partial(fingerprint, form=None)))


def _check(
    contents: Contents, record: CheckpointRecord, live: Live, aliases: Mapping[str, str]
) -> tuple[list[_Row], list[str]]:
    """A row for each tensor and each unreadable file, and what the user should be told."""
    known = {**{alias: live[name] for alias, name in aliases.items() if name in live}, **live}
    verdicts, found = _judge(contents, record, known)
    hashes = {file.path: file.sha256 for file in record.files}
    arrays = {file.path for file in record.files if file.format == "numpy"}
    rows = []
    for tensor, verdict in zip(record.tensors, verdicts, strict=True):
        # Sound optimizer state or metrics in an .npz say nothing of whether the weights match.
        if tensor.file in arrays:
            if not (verdict.live_name or tensor.weight or tensor.n_nan or tensor.n_inf):
                continue
        measured = {k: getattr(tensor, k) for k in CHECKPOINTS.names if hasattr(tensor, k)}
        rows.append({**measured, "tensor": tensor.name, **asdict(verdict)})
    notes = [f"{problem.problem}: {problem}" for problem in record.problems[:5]]
    for problem in record.problems:
        kind = "damaged" if problem.severity == "error" else "not read"
        reason = f"{kind} ({problem.problem}): {problem.message}"
        rows.append({"file": problem.path, "unmatched": reason})
    adapter = any("adapter" in tensor.file or "lora_" in tensor.name for tensor in record.tensors)
    if not rows:
        rows.append({"unmatched": "the checkpoint holds no tensors in a format that can be read"})
        notes.append("it holds no tensors in a format that can be read")
    elif not notes and not adapter and (absent := sorted(live.keys() - found)):
        notes.append(f"{count(len(absent), 'live tensor')} not found in it: {some(absent)}")
    when = {"checked_at": datetime.now(timezone.utc)}
    return [row | when | {"file_sha256": hashes.get(row.get("file", ""))} for row in rows], notes


def _superseded(earlier: list[_Row], current: list[_Row]) -> list[_Row]:
    """Rows for a save that was overwritten. What is in the file now does not describe it."""
    rows = earlier or [{k: row.get(k) for k in ("file", "tensor")} for row in current] or [{}]
    return [
        row | {"matches_live": None, "weights_step": None, "unmatched": SAVED_AGAIN} for row in rows
    ]


def _write_table(
    folder: RunFolder, rows: Mapping[_Save, list[_Row]], checked: CheckedFiles
) -> None:
    flat = [
        {k: _as_utf8(v) if isinstance(v, str) else v for k, v in row.items()}
        | {"attempt": attempt, "step": step}
        for label, attempt, step in sorted(rows, key=lambda save: (*save[1:], save[0]))
        for row in rows[label, attempt, step]
    ]
    metadata = footer(folder.run_id) | as_footer(checked)
    table = pa.Table.from_pylist(flat, CHECKPOINTS.with_metadata(metadata))
    with atomic_path(folder.checkpoint_table) as temporary, temporary.open("wb") as file:
        pq.write_table(table, file, compression="zstd")


def _is_fault(row: _Row) -> bool:
    return row.get("matches_live") is False or (row["unmatched"] or "").startswith("damaged")


def check_checkpoints(folder: RunFolder, saved: pa.Table) -> list[str]:
    """Write manifests/ and checkpoints.parquet for the saves in `saved`, and return notes."""
    ranks = {n: read_ranks(folder, n) for n in set(saved["attempt"].to_pylist())}
    saves = find_saves(saved, [rank for own in ranks.values() for rank in own])
    aliases = {n: {k: v for r in own for k, v in r.aliases.items()} for n, own in ranks.items()}
    unfinished = {(r.attempt, p) for own in ranks.values() for r in own for p in r.unfinished_saves}
    rows, checked = _earlier_check(folder)
    standing = {save.path: save for save in saves if not save.overwritten}
    notes, first_steps = [], FirstSteps()
    for save in sorted(saves, key=lambda save: (save.attempt, save.time)):
        live = first_steps.date(live_tensors(save.held.to_pylist()))
        if save.overwritten:
            continue
        label = save.path
        said: list[str] = []
        # The files may have had another name at the last merge.
        for name in {row["checkpoint"] for row in rows[save.key]} - standing.keys():
            checked.pop(name, None)
        try:
            contents = _open(folder, save)
            record, files = _hash(folder, label, contents) if contents else (None, ())
            if contents and record and not _was_pruned(record, rows[save.key]):
                checked[label] = files
                _write_manifest(folder, record)
                rows[save.key], said = _check(contents, record, live, aliases[save.attempt])
            elif not rows[save.key]:
                rows[save.key], said = [{"unmatched": GONE}], [GONE]
        except (InputError, OSError, MemoryError) as error:
            reason = f"it could not be checked: {str(error) or 'out of memory'}"
            rows[save.key], said = [{"unmatched": reason}], [reason]
        if any(
            attempt == save.attempt and Path(path).is_relative_to(save.saved_as)
            for attempt, path in unfinished
        ) and any(map(_is_fault, rows[save.key])):
            rows[save.key], said = [{"unmatched": _UNFINISHED}], [_UNFINISHED]
        notes += [f"checkpoint {label}: {note}" for note in said]
    for save in saves:
        if save.overwritten:
            current = rows[standing[save.path].key] if save.path in standing else []
            rows[save.key] = _superseded(rows[save.key], current)
    for save in saves:
        place = {"checkpoint": save.path, "saved_as": [save.saved_as, *save.covers]}
        rows[save.key] = [row | place for row in rows[save.key]]
        for covered in save.covers:
            rows.pop((covered, save.attempt, save.step), None)
    _write_table(folder, rows, checked)
    return notes
