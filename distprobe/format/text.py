"""Reads users' text files, in whichever Unicode encoding their editor saved them."""

import json
from pathlib import Path
from typing import Any, TextIO

from distprobe.format.errors import InputError


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32 text with the BOM dropped and every line ending as `\\n`."""
    try:
        with path.open("rb") as file:
            # It goes by the BOM, or by the zero bytes of the first character. Detectors that score
            # the text take some short UTF-8 for UTF-16, or swap the byte order.
            encoding = json.detect_encoding(file.read(4))
        return path.open(encoding=encoding, errors=errors)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """The whole of a text file."""
    with open_text(path) as file:
        try:
            return file.read()
        except UnicodeDecodeError as error:
            line = error.object[: error.start].count(b"\n") + 1
            raise InputError(
                f"{path}, line {line}: not valid {error.encoding} text; save the file as UTF-8"
            ) from None


def read_json(path: Path) -> Any:
    """The value in a JSON file."""
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply or holds too long a number") from None
