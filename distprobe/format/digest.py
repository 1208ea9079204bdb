"""The SHA-256 of a file, as `sha256sum` prints it."""

import hashlib
from pathlib import Path

from distprobe.format.errors import InputError


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                digest.update(block)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
