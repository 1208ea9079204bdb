"""Converts JSON-like values to dataclasses, and checks every type.

Stored records and users' configuration share this code, and differ in how strict it is. A record
must have exactly the type that was written, while a user may give a number as text.
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from distprobe.format.errors import ConfigError, suggest

# Takes a key and its value. `Annotated[T, parser]` marks a field that has a syntax of its own.
Parser = Callable[[str, Any], Any]
_Config = TypeVar("_Config")
_EXPECTED = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Limits:
    """The least and the greatest value of a number, as in `Annotated[int, Limits(1)]`."""

    low: float
    high: float = 2**53


def _refusal(key: str, value: Any, rule: str) -> ConfigError:
    return ConfigError(f"{key} is {repr(value)[:80]}; it {rule}")


def parse_choice(key: str, value: Any, choices: Mapping[str, Any]) -> Any:
    """The meaning of `value`, which is the text of one of `choices` in any case."""
    for choice, meaning in choices.items():
        if str(value).lower() == choice.lower():
            return meaning
    raise _refusal(key, value, f"takes {' or '.join(choices)}{suggest(str(value), choices)}")


def _user_scalar(kind: type, value: Any, key: str) -> Any:
    """Convert by way of text, which accepts quoted values and NumPy's scalars too."""
    if kind is bool:
        return parse_choice(key, value, {"true": True, "false": False})
    with suppress(ValueError):
        if kind is str and type(value) in (str, int):
            return str(value)
        if kind is int and str(value).isdecimal():
            return int(value)
        if kind is not str and math.isfinite(number := float(str(value))):
            if kind is float or number.is_integer():
                return kind(number)
    raise _refusal(key, value, f"must be {_EXPECTED[kind]}")


def _stored_scalar(kind: type, value: Any, key: str) -> Any:
    """Check a stored value's type. Integers in records are counts, so none may be negative."""
    with suppress(OverflowError):
        if kind is float and type(value) in (int, float) and math.isfinite(value):
            return float(value)
    if type(value) is kind and kind is not float and (kind is not int or value in range(2**63)):
        return value
    raise ConfigError(f"{key} holds a value of the wrong type")


@cache
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind, include_extras=True)


@dataclass(frozen=True)
class _Converter:
    from_user: bool
    parsers: Mapping[Any, Parser] = field(default_factory=dict)

    def convert(self, kind: Any, value: Any, key: str) -> Any:
        if kind is Any:
            return value
        if self.parsers and kind in self.parsers:
            return self.parsers[kind](key, value)
        if kind in _EXPECTED:
            return (_user_scalar if self.from_user else _stored_scalar)(kind, value, key)
        if kind is Path:
            return Path(self.convert(str, value, key)).expanduser()
        origin, arguments = get_origin(kind), get_args(kind)
        if origin in (Union, UnionType):
            return None if value is None else self.convert(arguments[0], value, key)
        if origin is Annotated:
            return self._annotated(arguments[0], arguments[1], value, key)
        if origin is Literal:
            return parse_choice(key, value, {choice: choice for choice in arguments})
        if origin in (list, tuple) and (isinstance(value, list) or self.from_user):
            items = value if isinstance(value, list) else [value]
            return origin(self.convert(arguments[0], item, key) for item in items)
        if origin is dict and isinstance(value, Mapping):
            return {k: self.convert(arguments[1], item, f"{key}.{k}") for k, item in value.items()}
        if is_dataclass(kind) and (isinstance(value, Mapping) or self.from_user):
            return self._dataclass(kind, value, key)
        raise ConfigError(f"{key} holds a value of the wrong type")

    def _annotated(self, kind: Any, rule: Limits | Parser, value: Any, key: str) -> Any:
        if not isinstance(rule, Limits):
            return rule(key, value)
        number = self.convert(kind, value, key)
        if number < rule.low:
            raise _refusal(key, number, f"must be at least {rule.low}")
        if number > rule.high:
            raise _refusal(key, number, f"must be at most {rule.high}")
        return number

    def _dataclass(self, kind: Any, values: Any, key: str) -> Any:
        types = _field_types(kind)
        if not isinstance(values, Mapping):
            example = f"{key}.{next(iter(types))}"
            raise ConfigError(
                f"{key} is a section, not a value; set a key in it, such as {example}"
            )
        given = {}
        for member in fields(kind):
            name = member.name
            if name in values:
                given[name] = self.convert(
                    types[name], values[name], f"{key}.{name}" if key else name
                )
            elif member.default is MISSING and member.default_factory is MISSING:
                raise ConfigError(f"{key} lacks {name}")
        return kind(**given)


def typed(kind: Any, value: Any, where: str) -> Any:
    """A stored `value` as the type `kind`, or a ValueError that names `where`.

    Keys that a later version added are passed over.
    """
    return _Converter(from_user=False).convert(kind, value, where)


def configured(
    kind: type[_Config], value: Any, key: str = "", parsers: Mapping[Any, Parser] | None = None
) -> _Config:
    """A user's `value` as the type `kind`, or a ConfigError that names `key`.

    A dataclass takes the keys that it has a field for. `parsers` reads the types that it names.
    """
    return _Converter(from_user=True, parsers=parsers or {}).convert(kind, value, key)
