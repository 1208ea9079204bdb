"""Tells a URL from a path, and names the local folders that stand for a run at a URL.

A job writes to a spool, from which each rank uploads its own files. A reader works in a mirror.
Each has the URL in a file, `.url`.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from distprobe.format.atomic import atomic_path

# `Path` turns the two slashes into one.
_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://?(.*)", re.DOTALL)
_MARKER = ".url"


def as_url(path: str | os.PathLike[str]) -> str | None:
    """`path` as a URL with no slash at the end, or None if it is a local path."""
    if not (found := _URL.fullmatch(os.fspath(path))):
        return None
    place, mark, options = found[2].partition("?")
    return f"{found[1].lower()}://{place.rstrip('/')}{mark}{options}"


def url_of(root: str | Path) -> str | None:
    """The URL that a spool or a mirror stands for, or None for any other folder."""
    with suppress(OSError, ValueError):
        text = Path(root, _MARKER).read_text(encoding="utf-8")
        # A run from someone else must not be able to send its readers to a server.
        if Path(root).resolve() in (local_path(text, "spool"), local_path(text, "mirror")):
            return text
    return None


def local_path(url: str, use: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "distprobe")
    cache = Path(os.environ.get("DISTPROBE_CACHE") or home).expanduser().resolve()
    name = re.sub(r"[^\w-]", "-", PurePosixPath(url.partition("?")[0]).name)[:100]
    return cache / use / hashlib.sha256(url.encode()).hexdigest()[:16] / name


def local_folder(url: str, use: str) -> Path:
    """The `spool` or the `mirror` of `url`, made if it is new."""
    root = local_path(url, use)
    root.mkdir(parents=True, exist_ok=True)
    with atomic_path(root / _MARKER) as temporary:
        temporary.write_text(url, encoding="utf-8")
    return root
