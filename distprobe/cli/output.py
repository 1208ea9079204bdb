"""Printing for commands: text that stays text, tables, strict JSON and CSV."""

import csv
import datetime
import decimal
import json
import math
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import zip_longest
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

WIDTH = 100
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_FORMULA = re.compile(r"[=+\-@\t\r]")


def console(*, stderr: bool = False) -> Console:
    """A console that reads no markup in what it prints, and is plain when piped."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)


def printable(text: str) -> str:
    """One line that cannot steer a terminal, and that stdout can encode."""
    text = _CONTROLS.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def say(line: str = "", style: str = "") -> None:
    """Print one line, unwrapped, in a Rich `style` if stdout is a terminal."""
    if style and sys.stdout.isatty():
        console().print(Text(printable(line), style))
    else:
        print(printable(line))


def number(value: float | None) -> str:
    """A statistic to four digits, a count in full, or `-` for null."""
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    right: Collection[str] = (),
    styles: Sequence[str] = (),
) -> None:
    """Print aligned columns, a row a line. `right` names columns; `styles` has one per row."""
    lines = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    for line, style in zip_longest(lines, ["bold", *styles], fillvalue=""):
        cells = []
        for title, cell, width in zip(header, line, widths, strict=True):
            padding = " " * (width - cell_len(cell))
            cells.append(padding + cell if title in right else cell + padding)
        say("  ".join(cells).rstrip(), style)


def jsonable(value: Any) -> Any:
    """`value` as strict JSON holds it. NaN and the infinities become the strings that name them."""
    match value:
        case float() if not math.isfinite(value):
            return json.dumps(value)
        case None | bool() | int() | float() | str():
            return value
        case dict():
            return {str(key): jsonable(item) for key, item in value.items()}
        case list() | tuple():
            return [jsonable(item) for item in value]
        case decimal.Decimal():
            # DuckDB's sums of integers arrive as decimals.
            return int(value) if value.as_tuple().exponent == 0 else float(value)
        case datetime.date() | datetime.time():
            return value.isoformat()
        case bytes():
            return value.hex()
    return str(value)


def print_json(value: Any) -> None:
    """Print `value` as strict JSON."""
    print(json.dumps(jsonable(value), indent=2, allow_nan=False))


def _csv_cell(value: Any) -> Any:
    if isinstance(value, str):
        # A spreadsheet would run a name such as `=cmd()` as a formula.
        return f"'{value}" if _FORMULA.match(value) else value
    if isinstance(value, list | tuple | dict):
        return json.dumps(jsonable(value))
    return value if isinstance(value, float) else jsonable(value)


def print_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Print CSV, with nulls empty and lists as JSON."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(_csv_cell, header))
    writer.writerows(map(_csv_cell, row) for row in rows)
