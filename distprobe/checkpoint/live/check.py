"""The merge step's check of a run's checkpoints against the weights that the ranks held."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from distprobe.checkpoint.live.names import LiveTensor, map_names
from distprobe.checkpoint.manifest.hashing import hash_checkpoint
from distprobe.checkpoint.manifest.records import (
    CheckpointRecord,
    TensorRecord,
    manifest_json,
    read_manifest,
)
from distprobe.checkpoint.read.contents import open_checkpoint
from distprobe.format.atomic import atomic_path
from distprobe.format.attempts import read_ranks
from distprobe.format.checked_files import (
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

_Row = dict[str, Any]
_Save = tuple[str, int, int]
_SAVED_AGAIN = "the job saved to this path again later"
_GONE = "it was gone before a merge could read it"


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
            rows[row["checkpoint"], row["attempt"], row["step"]].append(row)
        checked = read_checked_files(table, folder.root)
    return rows, checked


def _match_live(
    tensor: TensorRecord, held: list[LiveTensor], copies: int
) -> tuple[bool | None, str | None]:
    """Compare a saved tensor with the live ones that map to it. Returns True or False, or None
    and the reason why they cannot be compared. `copies` counts the files that hold its name.
    """
    fitting = [one for one in held if one.fits(tensor)]
    same = [one for one in fitting if one.dtype == tensor.dtype]
    if not held:
        return None, "no live name maps to this tensor"
    if tensor.piece:
        return None, "the file holds one rank's piece of the tensor"
    if any(tensor.fingerprint in one.fingerprints for one in same):
        return True, None
    if all(one.dtype != tensor.dtype for one in fitting or held):
        return (
            None,
            f"the file holds {tensor.dtype} and the ranks held {(fitting or held)[0].dtype}",
        )
    if not all(one.fingerprints for one in same or held):
        return None, "not every piece was recorded; call probe.checkpoint on every rank"
    if not fitting and (copies > 1 or len(held) > 1 or held[0].layout != "global"):
        return None, "the file or the ranks hold a piece whose place in the tensor is not known"
    return False, None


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


def _hash(folder: RunFolder, label: str) -> tuple[CheckpointRecord | None, tuple[CheckedFile, ...]]:
    """Hash the checkpoint again, even if its sizes and times are unchanged.

    Returns its record, which is None if it is gone, and its files of tensors.
    """
    path = folder.root / label
    if not os.path.lexists(path):
        return None, ()
    contents = open_checkpoint(path)
    if not contents.files and not contents.problems:
        return None, ()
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


def _check(
    record: CheckpointRecord, live: Mapping[str, list[LiveTensor]], aliases: Mapping[str, str]
) -> tuple[list[_Row], list[str]]:
    """A row for each tensor and each unreadable file, and what the user should be told."""
    known = {**{alias: live[name] for alias, name in aliases.items() if name in live}, **live}
    mapped = map_names(record.tensors, known)
    hashes = {file.path: file.sha256 for file in record.files}
    copies = defaultdict(set)
    for tensor in record.tensors:
        copies[tensor.name].add(tensor.file)
    arrays = {file.path for file in record.files if file.format == "numpy"}
    rows = []
    for number, tensor in enumerate(record.tensors):
        held = known[mapped[number]] if number in mapped else []
        # Sound optimizer state or metrics in an .npz say nothing of whether the weights match.
        if tensor.file in arrays and not (held or tensor.weight or tensor.n_nan or tensor.n_inf):
            continue
        matches, reason = _match_live(tensor, held, len(copies[tensor.name]))
        measured = {k: getattr(tensor, k) for k in CHECKPOINTS.names if hasattr(tensor, k)}
        rows.append(
            {**measured, "tensor": tensor.name, "matches_live": matches, "unmatched": reason}
        )
    notes = [f"{problem.problem}: {problem}" for problem in record.problems[:5]]
    for problem in record.problems:
        kind = "damaged" if problem.severity == "error" else "not read"
        reason = f"{kind} ({problem.problem}): {problem.message}"
        rows.append({"file": problem.path, "unmatched": reason})
    found = {aliases.get(name, name) for name in mapped.values()} | set(mapped.values())
    adapter = any("adapter" in tensor.file or "lora_" in tensor.name for tensor in record.tensors)
    if not rows:
        rows.append({"unmatched": "the checkpoint holds no tensors in a format that can be read"})
        notes.append("it holds no tensors in a format that can be read")
    elif not notes and not adapter and (absent := sorted(live.keys() - found)):
        notes.append(f"{count(len(absent), 'live tensor')} not found in it: {some(absent)}")
    return [{**row, "file_sha256": hashes.get(row.get("file", ""))} for row in rows], notes


def _live_tensors(saved: pa.Table) -> dict[str, list[LiveTensor]]:
    live = defaultdict(list)
    for row in saved.to_pylist():
        shape, fingerprints = tuple(row["global_shape"] or ()), tuple(row["fingerprints"] or ())
        live[row["name"]].append(LiveTensor(row["dtype"], shape, row["layout"], fingerprints))
    return dict(live)


def _superseded(earlier: list[_Row], current: list[_Row]) -> list[_Row]:
    """Rows for a save that was overwritten. What is in the file now does not describe it."""
    rows = earlier or [{k: row.get(k) for k in ("file", "tensor")} for row in current]
    return [{**row, "matches_live": None, "unmatched": _SAVED_AGAIN} for row in rows]


def _write_table(
    folder: RunFolder, rows: Mapping[_Save, list[_Row]], checked: CheckedFiles
) -> None:
    flat = [
        {k: _as_utf8(v) if isinstance(v, str) else v for k, v in row.items()}
        | {"checkpoint": label, "attempt": attempt, "step": step}
        for label, attempt, step in sorted(rows, key=lambda save: (*save[1:], save[0]))
        for row in rows[label, attempt, step]
    ]
    metadata = footer(folder.run_id) | as_footer(checked)
    table = pa.Table.from_pylist(flat, CHECKPOINTS.with_metadata(metadata))
    with atomic_path(folder.checkpoint_table) as temporary, temporary.open("wb") as file:
        pq.write_table(table, file, compression="zstd")


def check_checkpoints(folder: RunFolder, saved: pa.Table) -> list[str]:
    """Write manifests/ and checkpoints.parquet for the saves in `saved`, and return notes."""
    places = defaultdict(list)
    columns = (saved[name].to_pylist() for name in ("checkpoint", "attempt", "step"))
    for number, save in enumerate(zip(*columns, strict=True)):
        places[save].append(number)
    times = {
        save: max(saved["time"].take(places[save]).cast(pa.int64()).to_pylist()) for save in places
    }
    by_path = defaultdict(list)
    # By time within an attempt: a job that rolls back saves a lower step later.
    for save in sorted(places, key=lambda save: (save[1], times[save], save[2])):
        by_path[save[0]].append(save)

    rows, checked = _earlier_check(folder)
    notes = []
    aliases = {
        attempt: {k: v for rank in read_ranks(folder, attempt) for k, v in rank.aliases.items()}
        for attempt in {saves[-1][1] for saves in by_path.values()}
    }
    for label, (*overwritten, last) in by_path.items():
        said: list[str] = []
        try:
            record, files = _hash(folder, label)
            if record and not _was_pruned(record, rows[last]):
                checked[label] = files
                _write_manifest(folder, record)
                rows[last], said = _check(
                    record, _live_tensors(saved.take(places[last])), aliases[last[1]]
                )
            elif not rows[last]:
                rows[last], said = [{"unmatched": _GONE}], [_GONE]
        except (InputError, OSError, MemoryError) as error:
            reason = f"it could not be checked: {str(error) or 'out of memory'}"
            rows[last], said = [{"unmatched": reason}], [reason]
        for save in overwritten:
            rows[save] = _superseded(rows[save], rows[last])
        notes += [f"checkpoint {label}: {note}" for note in said]
    _write_table(folder, rows, checked)
    return notes
