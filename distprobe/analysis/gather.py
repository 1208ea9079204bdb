"""Brings together the folders of one run whose nodes shared no disk."""

import filecmp
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from distprobe.analysis.inventory import list_files
from distprobe.format.atomic import atomic_path
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder, create_folder, open_folder


def _nested(root: Path) -> list[RunFolder]:
    """The run folders directly in `root`, each once."""
    children = sorted(root.iterdir()) if root.is_dir() else []
    marked = (child for child in children if os.path.isfile(child / "run.json"))  # noqa: PTH113
    return list(dict.fromkeys(open_folder(child) for child in marked))


def _sources(path: str | Path) -> list[RunFolder]:
    """The run at `path` and the copies of its nodes' folders in it. The first is for the merge."""
    root = Path(path).expanduser()
    nested = _nested(root)
    if not (root / "run.json").exists() and len(nested) > 1:
        if len({folder.run_id for folder in nested}) > 1:
            raise InputError(f"{path} holds several runs; give one, such as {nested[-1].root}")
        return [RunFolder(root.resolve(), nested[0].run_id), *nested]
    outer = open_folder(path)
    return [outer, *(folder for folder in nested if folder.run_id == outer.run_id)]


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(target) as temporary:
        try:
            # Files in a run are replaced and never written in place, so a link is as good.
            os.link(source, temporary)
        except OSError:
            shutil.copy2(source, temporary)


def _gather(source: RunFolder, target: RunFolder) -> None:
    # Records first: rows that they count as written are then among the shards.
    for path in list_files(source.attempts):
        copy = target.attempts / path.relative_to(source.attempts)
        if not copy.exists() or path.stat().st_mtime_ns > copy.stat().st_mtime_ns:
            _copy(path, copy)
    for path in list_files(source.shards):
        copy = target.shards / path.relative_to(source.shards)
        while copy.exists() and not filecmp.cmp(path, copy):
            # One of the two is a bad copy. Keep both, and let the merge say which.
            copy = copy.with_name(f"other-{copy.name}")
        if not copy.exists():
            _copy(path, copy)


def gather_run(paths: Sequence[str | Path]) -> RunFolder:
    """The first of `paths`, after it has gained the shards and records of the others."""
    target, *others = dict.fromkeys(folder for path in paths for folder in _sources(path))
    for other in others:
        if other.run_id != target.run_id:
            raise InputError(
                f"{other.root} is run {other.run_id} and {target.root} is run {target.run_id}; "
                "merge takes the folders of one run, so merge each alone"
            )
    if others:
        create_folder(target.root, target.run_id)
    for other in others:
        _gather(other, target)
    return target
