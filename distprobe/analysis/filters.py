"""Filters on a table's columns, as SQL."""

from typing import Any

import pyarrow as pa

from distprobe.analysis.database import identifier, literal
from distprobe.format.errors import ConfigError, suggest
from distprobe.format.ranges import parse_ranges

_RANGED = ("attempt", "step", "rank", "first_rank")


def _condition(column: str, value: Any, kind: pa.DataType) -> str:
    name = identifier(column)
    if value is None:
        return f"{name} IS NULL"
    values = list(value) if isinstance(value, list | tuple | set) else [value]
    if not values:
        return "false"
    if column in _RANGED:
        parts = parse_ranges(value, column).parts
        return " OR ".join(
            f"{name} BETWEEN {p.start} AND {p[-1]} AND ({name} - {p.start}) % {p.step} = 0"
            for p in parts
        )
    if pa.types.is_list(kind):
        raise ConfigError(f"cannot filter on the list column {column!r}; use Run.sql")
    return f"{name} IN ({', '.join(literal(str(item)) for item in values)})"


def where(schema: pa.Schema, filters: dict[str, Any]) -> str:
    """The SQL condition for `filters`, as `Run.summary` takes them."""
    for column in filters:
        if column not in schema.names:
            raise ConfigError(f"no column is named {column!r}{suggest(column, schema.names)}")
    conditions = (_condition(key, value, schema.field(key).type) for key, value in filters.items())
    return " AND ".join(f"({condition})" for condition in conditions) or "true"
