"""The `json` export: a run's tables and records as strict JSON."""

import json
from dataclasses import asdict
from pathlib import Path

import pyarrow as pa

from distprobe.analysis.database import identifier, literal
from distprobe.analysis.reader import Reader
from distprobe.format.atomic import write_json
from distprobe.format.version import FORMAT_VERSION

_TABLES = ("summary", "checkpoints")


def _number(value: str) -> str:
    """JSON has no NaN or infinity, so they become strings, as they do under `--json`."""
    return (
        f"CASE WHEN isnan({value}) THEN to_json('NaN') WHEN isinf({value})"
        f" THEN to_json(if({value} > 0, 'Infinity', '-Infinity')) ELSE to_json({value}) END"
    )


def _column(field: pa.Field) -> str:
    name = value = identifier(field.name)
    if pa.types.is_floating(field.type):
        value = _number(name)
    elif pa.types.is_list(field.type) and pa.types.is_floating(field.type.value_type):
        value = f"[{_number('x')} FOR x IN {name}]"
    elif pa.types.is_timestamp(field.type):
        value = f"strftime(make_timestamp(epoch_us({name})), '%Y-%m-%dT%H:%M:%S.%f+00:00')"
    return f"{value} AS {name}"


def write(run: Reader, folder: Path) -> list[str]:
    """A list of rows for each table, and `attempts.json`."""
    for table in _TABLES:
        columns = ", ".join(map(_column, run.sql(f"FROM {table} LIMIT 0").schema))
        path = literal(str(folder.resolve() / f"{table}.json"))
        run.sql(f"COPY (SELECT {columns} FROM {table}) TO {path} (FORMAT json, ARRAY true)")
    attempts = [
        {
            **(asdict(each.record) if each.record else {"attempt": each.attempt}),
            "rank_records": [asdict(record) for record in each.records],
        }
        for each in run.coverage()
    ]
    # A config may hold NaN or Infinity.
    attempts = json.loads(json.dumps(attempts), parse_constant=str)
    head = {"format_version": FORMAT_VERSION, "run_id": run.folder.run_id}
    write_json(folder / "attempts.json", {**head, "attempts": attempts})
    return []
