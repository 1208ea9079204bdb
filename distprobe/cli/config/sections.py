"""Composed values as the workloads' frozen dataclasses, checked against their types."""

import dataclasses
import json
import math
import types
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from distprobe.format.errors import ConfigError, suggest
from distprobe.workload.config import GptSizes, HfModel, ModelChoice, TargetModel

_Section = TypeVar("_Section")
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def _scalar(kind: type, value: Any, key: str) -> Any:
    if kind is Path:
        return Path(_scalar(str, value, key)).expanduser()
    if kind is not str and isinstance(value, str):
        # Quoted values and ${oc.env:...} arrive as text.
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    if kind in (float, str) and type(value) is int and abs(value) < 10**99:
        return kind(value)
    if (isinstance(value, float) and not math.isfinite(value)) or type(value) is not kind:
        raise ConfigError(f"{key} must be {_EXPECTED[kind]}, not {repr(value)[:80]}")
    return value


def _model(values: Any) -> ModelChoice:
    if isinstance(values, Mapping) and "_target_" in values:
        target = _scalar(str, values["_target_"], "model._target_")
        return TargetModel(target, lambda: _instantiate(values))
    if isinstance(values, Mapping) and "path" in values:
        if values["path"] is None:
            raise ConfigError("model=hf needs model.path, a folder or a hub id")
        return build(HfModel, values, "model")
    return build(GptSizes, values, "model")


def _instantiate(values: Mapping[str, Any]) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(values, _convert_="all")
    except InstantiationException as error:
        cause = str(error.__cause__ or error).splitlines()
        raise ConfigError(
            f"cannot build model._target_={values['_target_']}: {' '.join(cause[:2])}"
        ) from None


def _convert(kind: Any, value: Any, key: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind == ModelChoice:
        return _model(value)
    if origin in (Union, types.UnionType):
        return None if value is None else _convert(arguments[0], value, key)
    if origin is Annotated:
        number, limits = _convert(arguments[0], value, key), arguments[1]
        if not limits.low <= number <= limits.high:
            side = f"at least {limits.low}" if number < limits.low else f"at most {limits.high}"
            raise ConfigError(f"{key} must be {side}, not {number}")
        return number
    if origin is Literal:
        if value not in arguments:
            hint = suggest(str(value), arguments) or f"; choose from {', '.join(arguments)}"
            raise ConfigError(f"unknown {key} {repr(value)[:80]}{hint}")
        return value
    if origin is tuple:
        items = value if isinstance(value, list) else [value]
        return tuple(_convert(arguments[0], item, key) for item in items)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return build(kind, value, key)
    return _scalar(kind, value, key)


def build(section: type[_Section], values: Any, key: str = "") -> _Section:
    """A `section` from those of `values` that it has a field for. `key` names it in errors."""
    hints = get_type_hints(section, include_extras=True)
    if not isinstance(values, Mapping):
        example = f"{key}.{next(iter(hints))}"
        raise ConfigError(f"{key} is a section, not a value; set a key in it, such as {example}")
    prefix = f"{key}." if key else ""
    given = {name: kind for name, kind in hints.items() if name in values}
    return section(**{n: _convert(kind, values[n], prefix + n) for n, kind in given.items()})
