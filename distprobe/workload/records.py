"""The workloads' small JSON files, read back into dataclasses with every type checked."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypeVar

from distprobe.format.atomic import write_json
from distprobe.format.errors import InputError
from distprobe.format.text import read_json
from distprobe.format.typed import typed
from distprobe.format.version import check_version

FORMAT_VERSION = 1
_Record = TypeVar("_Record")


def read_record(kind: type[_Record], path: Path) -> _Record:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int):
        check_version(version, path, FORMAT_VERSION)
    try:
        typed(int, version, "format_version")
        return typed(kind, content, path.name)
    except ValueError as error:
        raise InputError(f"{path} is damaged or not distprobe's: {error}") from None


def write_record(path: Path, record: Any) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **asdict(record)})


def finite_or_none(value: float) -> float | None:
    """`value` as strict JSON can hold it."""
    return value if math.isfinite(value) else None
