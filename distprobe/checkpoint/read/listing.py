"""Lists the files that make up a checkpoint."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from distprobe.checkpoint.formats.dcp import METADATA
from distprobe.checkpoint.problems import Problem, collect_problems
from distprobe.checkpoint.read.index import is_index, weight_map
from distprobe.format.errors import InputError

MAX_FILES = 1_000_000
MAX_FOLDER_DEPTH = 64
# Git and the Hugging Face client keep their own files in these.
SKIPPED_FOLDERS = (".git", ".cache")


@dataclass
class Listing:
    """`files` maps names relative to `root`, with forward slashes, to regular files."""

    root: Path
    files: dict[str, Path] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def _snapshot(path: Path) -> Path:
    """For a repository's folder in the Hugging Face cache, the snapshot that would be loaded."""
    if path.name.startswith("models--") and (path / "snapshots").is_dir():
        with suppress(OSError, UnicodeError):
            commit = (path / "refs" / "main").read_text().strip()
            if re.fullmatch(r"\w+", commit) and (path / "snapshots" / commit).is_dir():
                return path / "snapshots" / commit
        snapshots = list((path / "snapshots").iterdir())
        return snapshots[0] if len(snapshots) == 1 else path / "snapshots"
    return path


def _add(listing: Listing, path: Path, above: tuple[Path, ...]) -> None:
    name = path.relative_to(listing.root).as_posix()
    with collect_problems(listing.problems, name):
        if path.is_file():
            listing.files[name] = path
        elif path.is_dir():
            # A link to a folder that holds it would be followed for ever.
            if any(folder.is_relative_to(path.resolve()) for folder in above):
                return
            for child in sorted(path.iterdir()):
                if child.name not in SKIPPED_FOLDERS:
                    _add(listing, child, (*above, path.resolve()))
        elif path.is_symlink() and not path.exists():
            message = f"it links to {path.readlink()}, which is not there; download it again"
            listing.problems.append(Problem("missing_file", name, message))
    if len(listing.files) > MAX_FILES or len(above) > MAX_FOLDER_DEPTH:
        raise InputError(
            f"{listing.root} has over {MAX_FILES:,} files or {MAX_FOLDER_DEPTH} levels of folders; "
            "give the folder of one checkpoint"
        )


def require(path: Path) -> None:
    """Raise if `path` does not exist. A broken link passes, and is reported as a missing file."""
    if not os.path.lexists(path):
        raise InputError(f"{path} does not exist; give a checkpoint's file or folder")


def list_files(path: Path) -> Listing:
    """The files at `path`. An index file brings its shards, and DCP's `.metadata` its folder."""
    require(path)
    if METADATA.fullmatch(path.name):
        path = path.parent
    if path.is_dir():
        listing = Listing(_snapshot(path))
        _add(listing, listing.root, ())
        return listing
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is not a regular file; give a checkpoint's file or folder")
    listing = Listing(path.parent)
    _add(listing, path, ())
    if is_index(path.name) and listing.files:
        with suppress(InputError):
            for shard in sorted(set(weight_map(path).values())):
                if "/" not in shard and os.path.isfile(path.parent / shard):  # noqa: PTH113
                    listing.files[shard] = path.parent / shard
    return listing
