"""Files that appear whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any


@contextmanager
def atomic_path(path: Path, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds.

    Its name starts with a dot and ends in `.tmp`, so pandas and DuckDB's globs pass over it. With
    `overwrite=False` the first writer wins, and later ones get `FileExistsError`.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield temporary
        if overwrite:
            temporary.replace(path)
        else:
            _publish_once(temporary, path)
    finally:
        with suppress(OSError):
            temporary.unlink()


def _publish_once(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except FileExistsError:
        raise
    except OSError:
        # Object-store mounts have no hard links.
        if path.exists():
            raise FileExistsError(path) from None
        temporary.replace(path)


def write_json(path: Path, value: Any, *, overwrite: bool = True) -> None:
    """Write `value` to `path` as indented JSON."""
    with atomic_path(path, overwrite=overwrite) as temporary:
        temporary.write_text(json.dumps(value, indent=2, default=str) + "\n", encoding="utf-8")
