"""Runs every check on a checkpoint, and compares it with its manifest if one is given."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from distprobe.checkpoint.manifest.distance import estimate
from distprobe.checkpoint.manifest.hashing import hash_checkpoint
from distprobe.checkpoint.manifest.records import CheckpointRecord, TensorRecord, read_manifest
from distprobe.checkpoint.problems import Problem
from distprobe.checkpoint.read.contents import Contents, open_checkpoint
from distprobe.checkpoint.verify import soundness
from distprobe.checkpoint.verify.vocabulary import vocabulary_problems
from distprobe.format.errors import InputError
from distprobe.format.wording import some


@dataclass(frozen=True)
class Verdict:
    record: CheckpointRecord
    problems: tuple[Problem, ...]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return all(problem.severity != "error" for problem in self.problems)

    @property
    def unchecked(self) -> list[str]:
        """The files that may hold tensors that were not read."""
        return sorted({p.path for p in self.problems if p.problem == "unsupported"})


def _combined_record(records: Sequence[CheckpointRecord], folder: Path) -> CheckpointRecord | None:
    """One record for `folder`, from a manifest that lists its files or subfolders separately."""
    files, tensors = [], []
    for record in records:
        if record.exists and Path(record.path).absolute().is_relative_to(folder):
            below = Path(record.root).absolute().relative_to(folder)
            files += [replace(file, path=(below / file.path).as_posix()) for file in record.files]
            tensors += [replace(t, file=(below / t.file).as_posix()) for t in record.tensors]
    return replace(records[0], files=tuple(files), tensors=tuple(tensors)) if files else None


def choose_record(manifest: Path, label: str, path: Path) -> CheckpointRecord:
    """The checkpoint in `manifest` that describes `path`, which may have been moved since."""
    records = read_manifest(manifest)
    for found in (
        [record for record in records if record.label == label],
        [record for record in records if Path(record.path).absolute() == path.absolute()],
        [record for record in records if Path(record.path).name == path.absolute().name],
        records,
    ):
        if len(found) == 1:
            return found[0]
    if gathered := _combined_record(records, path.absolute()):
        return gathered
    raise InputError(
        f"{manifest} describes {len(records)} checkpoints "
        f"({some([record.label for record in records], 8)}); say which, as LABEL={path}"
    )


def _single_file_record(expected: CheckpointRecord, contents: Contents) -> CheckpointRecord:
    """What a manifest says of a file that is verified alone, perhaps under another name."""
    names = {file.path: file.path for file in expected.files if file.path in contents.files}
    if len(expected.files) == 1 and len(contents.files) == 1:
        names = {expected.files[0].path: next(iter(contents.files))}
    return replace(
        expected,
        files=tuple(replace(f, path=names[f.path]) for f in expected.files if f.path in names),
        tensors=tuple(replace(t, file=names[t.file]) for t in expected.tensors if t.file in names),
    )


def _change(old: TensorRecord | None, new: TensorRecord | None) -> str | None:
    if old is None or new is None:
        return "is gone" if old else "is new"
    if old.content == new.content:
        return None
    if (old.dtype, old.shape) != (new.dtype, new.shape):
        return f"was {old.dtype} {list(old.shape)} and is {new.dtype} {list(new.shape)}"
    distance = estimate(old, new).distance
    return "has other values" + (f", about {distance:.2g} of its norm away" if distance else "")


def _changes(
    contents: Contents, found: CheckpointRecord, expected: CheckpointRecord
) -> Iterator[Problem]:
    before, now = ({file.path: file for file in record.files} for record in (expected, found))
    faulty = {problem.path for problem in found.problems if problem.hides_tensors}
    changed = {
        name for name in before.keys() & now.keys() if before[name].sha256 != now[name].sha256
    }
    names = {path: name for name, path in contents.files.items()}
    # A tensor may lie in several files, and its record names only the first.
    sources = {
        (tensor.file, tensor.name): {names.get(block.source) for block in tensor.blocks}  # type: ignore[arg-type]
        for tensor in contents.tensors
    }
    old, new = ({(t.file, t.name): t for t in record.tensors} for record in (expected, found))
    in_file = defaultdict(list)
    for key in sorted(old.keys() | new.keys()):
        # A tensor in a damaged file is not also reported as gone.
        if (key in new or not faulty) and (change := _change(old.get(key), new.get(key))):
            for file in changed & {key[0], *sources.get(key, ())}:
                in_file[file].append((key[1], change))
    for name in sorted(before.keys() | now.keys()):
        if name not in now and name not in faulty:
            yield Problem("missing_file", name, "the manifest lists this file, and it is not there")
        elif name not in before:
            yield Problem("extra_file", name, "the manifest does not list this file")
        elif name in changed:
            for tensor, change in in_file[name]:
                yield Problem("changed", name, f"since the manifest, {tensor} {change}", tensor)
            if not in_file[name]:
                sizes = f"{before[name].size:,} bytes then, {now[name].size:,} now"
                same = name not in faulty and any(t.file == name for t in found.tensors)
                tail = ", though its tensors are the same" if same else ""
                yield Problem("changed", name, f"its SHA-256 is not the manifest's ({sizes}){tail}")


def verify(path: Path, label: str, manifest: Path | None = None) -> Verdict:
    expected = choose_record(manifest, label, path) if manifest else None
    if expected and expected.exists and not os.path.lexists(path):
        gone = Problem("missing_file", str(path), "the manifest describes it, and it is not there")
        return Verdict(CheckpointRecord(label, str(path), exists=False), (gone,))
    contents = open_checkpoint(path, without=[manifest] if manifest else [])
    record = hash_checkpoint(contents, label)
    faulty = {problem.path for problem in record.problems}
    sound_files = {name: file for name, file in contents.files.items() if name not in faulty}
    problems = [
        *record.problems,
        *soundness.absent_weights(contents, record),
        *soundness.adapters(contents, record),
        *soundness.non_finite(contents, record),
        *vocabulary_problems(sound_files, record.tensors),
        *soundness.wrapped_names(contents, record),
    ]
    if expected:
        # A shard that its index already showed to be missing is reported only once.
        expected = expected if contents.path.is_dir() else _single_file_record(expected, contents)
        named = {problem.path for problem in problems if problem.problem == "missing_file"}
        problems += [p for p in _changes(contents, record, expected) if p.path not in named]
    notes = list(contents.notes)
    if not record.tensors and not problems:
        notes.append(f"{path} holds no tensors, so only its files were checked")
    if infinite := [tensor.name for tensor in soundness.expected_infinities(record)]:
        notes.append(f"Inf is taken as a mask, a bound or a score in {some(infinite)}")
    problems.sort(key=lambda problem: problem.severity != "error")
    return Verdict(record, tuple(problems), tuple(notes))
