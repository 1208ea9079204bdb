"""The workloads' small JSON files, read back into dataclasses with every type checked."""

import math
from dataclasses import asdict, is_dataclass
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

from distprobe.format.atomic import write_json
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.text import read_json
from distprobe.format.version import check_version

FORMAT_VERSION = 1
_Record = TypeVar("_Record")


def _typed(kind: Any, value: Any, key: str) -> Any:
    if get_origin(kind) is Annotated:
        kind, limits = get_args(kind)
        value = value if limits.low <= _typed(kind, value, key) <= limits.high else None
    if isinstance(kind, UnionType):
        return None if value is None else _typed(get_args(kind)[0], value, key)
    if isinstance(value, dict) and get_origin(kind) is dict:
        return {name: _typed(get_args(kind)[1], item, name) for name, item in value.items()}
    if isinstance(value, dict) and isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind, include_extras=True)
        return kind(**{name: _typed(hint, value.get(name), name) for name, hint in hints.items()})
    if type(value) is not kind or (kind is int and value < 0):
        raise ConfigError(f"{key!r} is missing or wrong")
    return value


def read_record(kind: type[_Record], path: Path) -> _Record:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if isinstance(version, int):
        check_version(version, path, FORMAT_VERSION)
    try:
        _typed(int, version, "format_version")
        return _typed(kind, content, path.name)
    except ConfigError as error:
        raise InputError(f"{path} is damaged or not distprobe's: {error}") from None


def write_record(path: Path, record: Any) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, **asdict(record)})


def finite_or_none(value: float) -> float | None:
    """`value` as strict JSON can hold it."""
    return value if math.isfinite(value) else None
