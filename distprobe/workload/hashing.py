"""SHA-256 of files, as `sha256sum` prints it."""

from pathlib import Path

from distprobe.format.digest import sha256_of
from distprobe.format.errors import InputError


def file_sha256(path: Path) -> str:
    try:
        return sha256_of(path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
