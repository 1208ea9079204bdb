"""`distprobe query`: SQL over a run, printed as a table, JSON or CSV."""

import argparse
import sys
from collections.abc import Iterator
from itertools import chain, count
from typing import Any

import pyarrow as pa

from distprobe.analysis.reader import read_run
from distprobe.cli.output import jsonable, print_csv, print_json, print_table, printable
from distprobe.format.wording import shell_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument(
        "sql",
        metavar="SQL",
        help="DuckDB SQL over the views shards, summary and checkpoints; latest and latest_shards"
        " hold each step's latest attempt",
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print a list of rows")
    form.add_argument("--csv", action="store_true", help="print CSV")


def _rows(table: pa.Table) -> Iterator[tuple[Any, ...]]:
    for batch in table.to_batches(4096):
        yield from zip(*(column.to_pylist() for column in batch.columns), strict=True)


def _cell(value: Any) -> str:
    match value:
        case None:
            return "NULL"
        case bool():
            return str(value).lower()
        case float():
            return f"{value:.6g}"
        case list():
            return f"[{', '.join(map(_cell, value))}]"
    return str(jsonable(value))


def _distinct(names: list[str]) -> list[str]:
    """A join can give two columns one name, and an object would keep only one of them."""
    keys: dict[str, None] = {}
    for name in names:
        candidates = chain([name], (f"{name}_{n}" for n in count(1)))
        keys[next(key for key in candidates if key not in keys)] = None
    return list(keys)


def run(args: argparse.Namespace) -> int:
    opened = read_run(args.run)
    table = opened.sql(args.sql)
    notes = opened.left_out()
    if "checkpoints" in args.sql.lower() and opened.unchecked_checkpoints():
        command = f"distprobe merge {shell_path(opened.folder.root)}"
        notes.append(f"some checkpoints are unchecked; to check them, run: {command}")
    for note in notes:
        print(f"distprobe: {printable(note)}", file=sys.stderr)
    if args.json:
        keys = _distinct(table.column_names)
        print_json([dict(zip(keys, row, strict=True)) for row in _rows(table)])
    elif args.csv:
        print_csv(table.column_names, _rows(table))
    else:
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        right = [field.name for field in table.schema if any(test(field.type) for test in numeric)]
        print_table(table.column_names, (list(map(_cell, r)) for r in _rows(table)), right=right)
    return 0
