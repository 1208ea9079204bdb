"""Values read from JSON, as the dataclasses that they describe, with every type checked."""

import sys
from dataclasses import MISSING, fields, is_dataclass
from types import UnionType
from typing import Annotated, Any, get_args, get_origin


def _record(kind: Any, value: dict[str, Any], where: str) -> Any:
    given = {}
    for field in fields(kind):
        if field.name in value:
            given[field.name] = typed(field.type, value[field.name], f"{where}.{field.name}")
        elif field.default is MISSING and field.default_factory is MISSING:
            raise ValueError(f"{where} lacks {field.name}")
    return kind(**given)


def typed(kind: Any, value: Any, where: str) -> Any:
    """`value` as the type `kind`, or a ValueError that names `where`.

    Keys that a later version added are passed over. Whole numbers are counts, so never negative.
    """
    if kind is float:
        if type(value) in (int, float) and abs(value) <= sys.float_info.max:
            return float(value)
    elif kind is Any or (type(value) is kind and (kind is not int or 0 <= value < 2**63)):
        return value
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else typed(arguments[0], value, where)
    if origin is Annotated:
        if arguments[1].low <= (number := typed(arguments[0], value, where)) <= arguments[1].high:
            return number
    elif origin in (list, tuple) and isinstance(value, list):
        return origin(typed(arguments[0], item, where) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: typed(arguments[1], item, f"{where}.{key}") for key, item in value.items()}
    elif is_dataclass(kind) and isinstance(value, dict):
        return _record(kind, value, where)
    raise ValueError(f"{where} holds a value of the wrong type")
