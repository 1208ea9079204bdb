"""The checkpoint files that a merge read, and whether they have changed since.

The list is kept in the footer of checkpoints.parquet, so it is replaced together with the rows.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import pyarrow.parquet as pq

from distprobe.format.digest import sha256_of
from distprobe.format.errors import InputError
from distprobe.format.typed import typed

FOOTER_KEY = b"distprobe.checked_files"
# Copying a run changes its files' times. Up to this many bytes are hashed again to see through it.
MAX_REHASHED = 1 << 28
# The reasons in `unmatched` for a save whose files no merge can read any more.
SAVED_AGAIN = "the job saved to this path again later"
GONE = "it was gone before a merge could read it"


@dataclass(frozen=True)
class CheckedFile:
    # Relative to the run's folder, or absolute.
    path: str
    sha256: str
    # What `file_status` gave before the file was hashed. None in tables that did not record it.
    status: tuple[int, ...] | None = None


# For each checkpoint's path, its files of tensors.
CheckedFiles = Mapping[str, tuple[CheckedFile, ...]]


def file_status(path: Path) -> tuple[int, int, int] | None:
    """A file's size, mtime and ctime, or None if it is gone. No tool can set the ctime back."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def as_footer(checked: CheckedFiles) -> dict[bytes, bytes]:
    listed = {label: [asdict(file) for file in files] for label, files in checked.items()}
    return {FOOTER_KEY: json.dumps(listed).encode()}


def read_checked_files(table: pq.ParquetFile, root: Path) -> dict[str, tuple[CheckedFile, ...]]:
    """The footer's list. For a table without one, the files that its matching rows name."""
    if listed := (table.metadata.metadata or {}).get(FOOTER_KEY):
        return typed(dict[str, tuple[CheckedFile, ...]], json.loads(listed), "the checked files")
    found: dict[str, set[CheckedFile]] = {}
    for row in table.read(["checkpoint", "file", "file_sha256", "matches_live"]).to_pylist():
        if row["matches_live"] and None not in row.values():
            saved = Path(row["checkpoint"])
            folder = saved.parent if (root / saved).is_file() else saved
            file = CheckedFile(str(folder / row["file"]), row["file_sha256"])
            found.setdefault(row["checkpoint"], set()).add(file)
    return {label: tuple(sorted(files, key=lambda f: f.path)) for label, files in found.items()}


def _has_changed(path: Path, sha256: str) -> bool:
    try:
        return sha256_of(path) != sha256
    except InputError:
        return True


def changed_checkpoints(checked: CheckedFiles, root: Path) -> dict[str, str]:
    """The checkpoints whose files may no longer be the ones that were checked, with the reason.

    A checkpoint whose files are all gone was deleted on purpose, and is not among them.
    """
    reasons, budget = {}, MAX_REHASHED
    for label, files in checked.items():
        statuses = [file_status(root / file.path) for file in files]
        if not any(statuses):
            continue
        for file, status in zip(files, statuses, strict=True):
            if status is None:
                change = "was removed"
            elif status == file.status:
                continue
            elif file.status and status[0] != file.status[0]:
                change = "changed"
            elif status[0] > budget:
                change = "may have changed"
            else:
                budget -= status[0]
                if not _has_changed(root / file.path, file.sha256):
                    continue
                change = "changed"
            name = Path(file.path).name.encode(errors="backslashreplace").decode()
            reasons[label] = f"{name} {change} after the merge"
            break
    return reasons
