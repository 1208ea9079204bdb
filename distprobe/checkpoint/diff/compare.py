"""Compares two checkpoints, or manifests of them, tensor by tensor."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from distprobe.checkpoint.diff.pairing import pair_tensors
from distprobe.checkpoint.formats.stored import StoredTensor
from distprobe.checkpoint.manifest.distance import Distance, estimate, measure
from distprobe.checkpoint.manifest.hashing import hash_checkpoint, thread_pool
from distprobe.checkpoint.manifest.records import (
    CheckpointRecord,
    TensorRecord,
    is_manifest,
    read_manifest,
)
from distprobe.checkpoint.problems import Problem, collect_problems
from distprobe.checkpoint.read.contents import open_checkpoint
from distprobe.format.errors import InputError
from distprobe.format.wording import some


@dataclass(frozen=True)
class DiffInput:
    """A checkpoint or a manifest to compare. Only a checkpoint has `stored` tensors to read."""

    record: CheckpointRecord
    stored: Mapping[tuple[str, str], StoredTensor] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Change:
    tensor: str
    a: TensorRecord
    b: TensorRecord
    measured: Distance


@dataclass(frozen=True)
class Difference:
    """The result of a comparison.

    `files` lists the files without tensors that differ, which decide only if there are no tensors.
    `unread` lists the files whose tensors could not be read and whose bytes differ.
    """

    identical: bool
    n_compared: int
    changed: list[Change]
    only_a: list[str]
    only_b: list[str]
    files: dict[str, list[str]]
    notes: list[str]
    unread: list[str]


def _from_manifest(path: Path, label: str) -> CheckpointRecord:
    """The checkpoint with this label, or else all of them, each under its own."""
    records = read_manifest(path)
    if len(chosen := [r for r in records if r.label == label] or list(records)) == 1:
        return chosen[0]
    return CheckpointRecord(
        *(label, str(path), True),
        files=tuple(replace(f, path=f"{r.label}/{f.path}") for r in chosen for f in r.files),
        tensors=tuple(
            replace(t, part=f"{r.label}/{t.part}", file=f"{r.label}/{t.file}")
            for r in chosen
            for t in r.tensors
        ),
        problems=tuple(replace(p, path=f"{r.label}/{p.path}") for r in chosen for p in r.problems),
    )


def _require_readable(label: str, problems: tuple[Problem, ...] | list[Problem]) -> None:
    # A broken config.json hides no tensor. It shows as a file that differs.
    for problem in problems:
        if not problem.hides_tensors or problem.problem == "unsupported":
            continue
        if not problem.path.endswith((".json", ".model")) or ".index." in problem.path:
            raise InputError(f"cannot compare {label}: {problem} ({problem.problem})")


def read_side(path: Path, label: str) -> DiffInput:
    """Hash a checkpoint or load a manifest. Raises if a file of tensors could not be read."""
    if is_manifest(path):
        record = _from_manifest(path, label)
        if not record.exists:
            raise InputError(f"{path} records that {record.path} did not exist; give another")
        _require_readable(label, record.problems)
        return DiffInput(record, notes=tuple(map(str, record.problems)))
    contents = open_checkpoint(path)
    if not contents.files and not contents.problems:
        raise InputError(f"{path} has no files; give a checkpoint or a manifest")
    _require_readable(label, contents.problems)
    record = hash_checkpoint(contents, label)
    _require_readable(label, record.problems)
    stored = {(tensor.file, tensor.name): tensor for tensor in contents.tensors}
    return DiffInput(record, stored, (*contents.notes, *map(str, record.problems)))


def _changes(
    a: DiffInput, b: DiffInput, pairs: dict[str, tuple[TensorRecord, TensorRecord]]
) -> list[Change]:
    if not (a.stored and b.stored):
        return [Change(name, x, y, estimate(x, y)) for name, (x, y) in pairs.items()]
    stored = {
        n: (a.stored[x.file, x.name], b.stored[y.file, y.name]) for n, (x, y) in pairs.items()
    }
    changes, failures = [], list[Problem]()
    with thread_pool("comparing", sum(x.nbytes for x, _ in stored.values())) as (pool, advance):
        futures = {n: pool.submit(measure, pairs[n][0], *stored[n], advance) for n in pairs}
        for name, future in futures.items():
            with collect_problems(failures, name):
                changes.append(Change(name, *pairs[name], future.result()))
            if failures:
                raise InputError(f"cannot compare {failures[0]}")
    return changes


def _other_files(
    a: CheckpointRecord, b: CheckpointRecord, unread: set[str]
) -> dict[str, list[str]]:
    every = not (a.tensors or b.tensors)
    listed = unread | {tensor.file for record in (a, b) for tensor in record.tensors}
    x, y = (
        {
            file.path: file.sha256
            for file in record.files
            if every or not (file.path in listed or file.format == "dcp" or ".index." in file.path)
        }
        for record in (a, b)
    )
    if every and len(x) == len(y) == 1:
        y = dict(zip(x, y.values(), strict=True))
    return {
        "changed": sorted(name for name in x.keys() & y.keys() if x[name] != y[name]),
        "only_a": sorted(x.keys() - y.keys()),
        "only_b": sorted(y.keys() - x.keys()),
    }


def _unread_files(record: CheckpointRecord, other: CheckpointRecord) -> set[str]:
    """The files of `record` that may hold tensors which it does not list."""
    unread = {problem.path for problem in record.problems if problem.problem == "unsupported"}
    # An older manifest only hashed some formats that are read now.
    hashed_only = {file.path for file in record.files if file.format in (None, "zip")}
    return unread | (hashed_only & {tensor.file for tensor in other.tensors})


def _compare_unread(
    a: CheckpointRecord, b: CheckpointRecord, unread: set[str]
) -> tuple[list[str], list[str]]:
    """Compare files by their bytes. Returns those that differ, and notes on the others."""
    x, y = ({file.path: file.sha256 for file in record.files} for record in (a, b))
    if len(x) == len(y) == 1:
        x, y = (dict.fromkeys(x | y, *side.values()) for side in (x, y))
    shared = sorted(unread & x.keys() & y.keys())
    notes = [
        f"not compared, being unread files that only {side} has: {some(sorted(names))}"
        for side, names in (
            ("A", unread & x.keys() - y.keys()),
            ("B", unread & y.keys() - x.keys()),
        )
        if names
    ]
    if same := [name for name in shared if x[name] == y[name]]:
        notes.append(f"compared as bytes, and the same: {some(same)}")
    return [name for name in shared if x[name] != y[name]], notes


def diff(a: DiffInput, b: DiffInput) -> Difference:
    unread = _unread_files(a.record, b.record) | _unread_files(b.record, a.record)
    differing, unread_notes = _compare_unread(a.record, b.record, unread)
    # Where one side has no tensors for such a file, the other side's have nothing to pair with.
    read_on_both = {t.file for t in a.record.tensors} & {t.file for t in b.record.tensors}
    on_both = {file.path for file in a.record.files} & {file.path for file in b.record.files}
    by_bytes = unread & on_both - read_on_both
    pairing = pair_tensors(
        *([t for t in side.record.tensors if t.file not in by_bytes] for side in (a, b))
    )
    unequal = {name: (x, y) for name, (x, y) in pairing.pairs.items() if x.content != y.content}
    changed = _changes(a, b, unequal)
    changed.sort(key=lambda c: (c.measured.distance is not None, -(c.measured.distance or 0)))
    files, notes = _other_files(a.record, b.record, unread), pairing.notes + unread_notes
    for side in (a, b):
        parts = sorted({tensor.part for tensor in side.record.tensors if tensor.weight})
        if not pairing.pairs and len(parts) > 1:
            notes.append(f"{side.record.label} holds {some(parts)}; give one of them instead")
    has_tensors = a.record.tensors or b.record.tensors
    differs = changed or pairing.only_a or pairing.only_b
    identical = not (differs or differing) if has_tensors else not any(files.values())
    return Difference(
        identical,
        len(pairing.pairs),
        changed,
        pairing.only_a,
        pairing.only_b,
        files,
        notes,
        differing,
    )
