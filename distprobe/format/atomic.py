"""Writes files atomically, so that a reader sees a whole file or none."""

import json
import os
import re
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# A lock is held for a rename or two. One that stays this many seconds was left by a killed process.
LOCK_TIMEOUT = 5.0
# Whether a process on another host still runs cannot be told, so its files are judged by their age.
_ABANDONED_AFTER = 24 * 3600.0
_TEMPORARY = re.compile(r"\.(?:(?P<host>[0-9a-f]{8})-(?P<pid>\d{1,9})-)?[0-9a-f]{32}\.tmp")


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


@contextmanager
def atomic_path(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds.

    Its name starts with a dot and ends in `.tmp`, so pandas and DuckDB's globs pass over it. With
    `overwrite=False` the first writer wins, and later ones get `FileExistsError`.
    """
    temporary = path.with_name(f".{_host()}-{os.getpid()}-{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if overwrite:
            temporary.replace(path)
        else:
            _publish_once(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keep other processes out of a short block that creates `path`.

    The lock is a folder, because every file system can make one, and many lack `flock`.
    """
    lock, deadline = path.with_name(f".{path.name}.lock"), time.monotonic() + LOCK_TIMEOUT
    while time.monotonic() < deadline:
        try:
            lock.mkdir()
            break
        except FileExistsError:
            time.sleep(0.02)
    try:
        yield
    finally:
        with suppress(OSError):
            lock.rmdir()


def _publish_once(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:
        # Object-store mounts have no hard links, and a rename would replace the winner's file.
        if not path.exists():
            with locked(path):
                if not path.exists():
                    temporary.replace(path)
                    return
        raise FileExistsError(path) from None


def write_json(path: Path, value: Any, *, overwrite: bool = True) -> None:
    """Write `value` to `path` as indented JSON."""
    with atomic_path(path, overwrite=overwrite) as temporary:
        temporary.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")


def _is_abandoned(path: Path) -> bool:
    name = _TEMPORARY.fullmatch(path.name)
    if name is None:
        return False
    if name["host"] == _host():
        try:
            os.kill(int(name["pid"]), 0)
        except ProcessLookupError:
            return True
    # Earlier releases did not put the writer in the name.
    return name["host"] is None or time.time() - path.lstat().st_mtime > _ABANDONED_AFTER


def clear_abandoned(folder: Path) -> None:
    """Delete the temporary files in `folder` whose writers were killed."""
    for path in folder.glob(".*.tmp"):
        with suppress(OSError):
            if _is_abandoned(path):
                path.unlink()
