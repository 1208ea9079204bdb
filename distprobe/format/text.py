"""Users' text files, however their editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any, TextIO

from distprobe.format.errors import InputError

# UTF-32's marks come first: the little-endian one begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    # UTF-16 with no mark: every other byte of Latin text is zero.
    for start, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[start::2].count(0) > len(head) // 4 >= 4 * head[1 - start :: 2].count(0):
            return encoding
    return "utf-8-sig"


def open_text(path: Path, errors: str = "strict") -> TextIO:
    """Open UTF-8, UTF-16 or UTF-32 text with the BOM dropped and every line ending as `\\n`."""
    try:
        with path.open("rb") as file:
            head = file.read(512)
        return path.open(encoding=_encoding(head), errors=errors)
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
