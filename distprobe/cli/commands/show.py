"""`distprobe show`: a run's coverage, and a table of trends for each kind of row."""

import argparse
import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.cells import cell_len

from distprobe.analysis.database import read_sql
from distprobe.analysis.filters import where
from distprobe.analysis.reader import Reader, read_run
from distprobe.cli.output import WIDTH, print_table, printable, say
from distprobe.cli.overview import Line, describe, print_lines, step_span
from distprobe.cli.sparkline import heights, sparkline
from distprobe.format.errors import suggest
from distprobe.format.patterns import parse_patterns
from distprobe.format.schema import SUMMARY
from distprobe.format.wording import count, shell_path

Trend = dict[str, Any]

_MOST_ROWS = 90


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--kind", help="only these kinds of row, such as grad,activation")
    parser.add_argument("--name", help="only these tensors: globs, or re: and a regex")
    parser.add_argument("--step", help="only these steps, such as 7, 100- or 0-99:10")
    parser.add_argument("--attempt", type=int, help="this attempt, not each step's latest")
    parser.add_argument("--all", action="store_true", help="leave out no row and shorten no name")


def _peaks(trend: Trend) -> dict[int, float]:
    return {b["bin"]: b["peak"] for b in trend["bins"] if b["peak"] is not None}


def _sparkline(trend: Trend) -> str:
    peaks = _peaks(trend)
    bad = {each["bin"] for each in trend["bins"] if each["bad"]}
    return sparkline([math.nan if at in bad else peaks.get(at) for at in range(trend["n_bins"])])


def _note(trend: Trend) -> str:
    """The worst thing about a tensor, with the step at which it began."""
    for column, word in (("nan_step", "NaN"), ("inf_step", "Inf"), ("odd_step", "differs")):
        if trend[column] is not None:
            return f"{word}@{trend[column]}"
    flags = (("incomplete", "incomplete"), ("absent", "no grad"), ("partial", "partial"))
    return next((word for column, word in flags if trend[column]), "")


def _notable(trends: list[Trend], most: int) -> list[Trend]:
    """The tensors with a note, then those that moved most, kept in model order."""

    def interest(index: int) -> tuple[bool, bool, float]:
        note, peaks = _note(trends[index]), [*_peaks(trends[index]).values()]
        return "@" not in note, not note, -heights(peaks)[1] if peaks else 0.0

    return [trends[index] for index in sorted(sorted(range(len(trends)), key=interest)[:most])]


def _shortened(name: str, width: int) -> str:
    """Cut in the middle: a name's layer number and its last part tell it from its neighbours."""
    short, keep = name, min(len(name), width)
    while cell_len(short) > width:
        keep -= 1
        short = f"{name[: keep // 2]}~{name[len(name) - (keep + 1) // 2 :]}"
    return short


def _label(trend: Trend, staged: bool) -> str:
    slot = f" [{trend['slot']}]" if trend["slot"] else ""
    return printable(trend["name"] + slot + (f" @{trend['first_rank']}" if staged else ""))


def _print_kind(trends: list[Trend], most: int | None) -> None:
    head, shown = trends[0], _notable(trends, most or len(trends))
    one_step = head["first_step"] == head["last_step"]
    value = "mean" if head["kind"] == "logged" else "rms"
    titles = {"first": f"first {value}", "last": f"last {value}", "abs_max": "abs_max"}
    if one_step:
        titles = {name: name for name in ("mean", "std", "min", "max")}
    header = [*titles.values(), *["trend"] * (not one_step), ""]
    cells = [
        [
            *("-" if trend[column] is None else f"{trend[column]:.3g}" for column in titles),
            *[_sparkline(trend)] * (not one_step),
            _note(trend),
        ]
        for trend in shown
    ]
    room = WIDTH - sum(2 + max(map(len, column)) for column in zip(header, *cells, strict=True))
    staged = any(trend["first_rank"] for trend in trends)
    labels = [_label(trend, staged) for trend in shown]
    steps = f"step{'s' * (not one_step)} {step_span(head['first_step'], head['last_step'])}"
    say()
    say(f"{head['kind']}, {steps}", "bold cyan")
    print_table(
        ["name @first rank of its stage" if staged else "name", *header],
        [
            [_shortened(label, room) if most else label, *row]
            for label, row in zip(labels, cells, strict=True)
        ],
        right=titles.values(),
        styles=["yellow" if row[-1] not in ("", "partial") else "" for row in cells],
    )
    if hidden := len(trends) - len(shown):
        say(f"and {count(hidden, 'more tensor')} that moved less; see --name and --all", "dim")


def _share(sizes: Sequence[int]) -> int:
    """The most rows for one kind, such that all kinds together stay near the limit."""
    most = _MOST_ROWS
    while most > 8 and sum(min(size, most) for size in sizes) > _MOST_ROWS:
        most -= 1
    return most


def _distinct(opened: Reader, column: str) -> list[str]:
    found = opened.sql(f"SELECT DISTINCT {column} FROM summary ORDER BY 1")
    return list(found[column].to_pylist())


def _filters(opened: Reader, args: argparse.Namespace) -> tuple[dict[str, Any], list[str]]:
    """The filters that the flags ask for, and a remark on each word that matches nothing."""
    filters = {key: vars(args)[key] for key in ("step", "attempt") if vars(args)[key] is not None}
    remarks = []
    if args.kind is not None:
        kinds, filters["kind"] = _distinct(opened, "kind"), []
        for word in map(str.strip, args.kind.split(",")):
            # A probe's name is its kind's plural.
            filters["kind"].append(word if word in kinds else word.removesuffix("s"))
            if filters["kind"][-1] not in kinds:
                remarks.append(f"no row is of the kind {word!r}{suggest(word, kinds)}")
    if args.name is not None:
        names, filters["name"] = _distinct(opened, "name"), []
        for pattern in parse_patterns(args.name, "--name"):
            filters["name"] += (matched := [name for name in names if pattern.covers(name)])
            if not matched:
                remarks.append(f"no name matches {pattern.text!r}{suggest(pattern.text, names)}")
    return filters, remarks


def run(args: argparse.Namespace) -> int:
    opened = read_run(args.run)
    filters, remarks = _filters(opened, args)
    source = "latest" if args.attempt is None else "summary"
    # Saved weights have their own lines above, and would repeat for every checkpoint.
    rest = "" if "kind" in filters else " AND kind != 'saved_param'"
    # Rows of timing describe no tensor.
    rest += " AND kind NOT IN ('timing', 'preflight')"
    opened.sql(f"CREATE VIEW shown AS FROM {source} WHERE {where(SUMMARY, filters)}{rest}")
    trends = opened.sql(read_sql("trends")).to_pylist()
    if filters and not trends and not remarks:
        remarks.append("no row passes these filters")
    if args.attempt is not None:
        remarks.append(f"the tables are of attempt {args.attempt} alone")
    lines = [Line("run", shell_path(opened.folder.root)), *describe(opened, every_attempt=True)]
    print_lines([*lines, *(Line("filter", remark) for remark in remarks)], everything=args.all)
    kinds = [list(group) for _, group in groupby(trends, key=lambda trend: trend["kind"])]
    most = None if args.all else _share([len(group) for group in kinds])
    for group in kinds:
        _print_kind(group, most)
    return 0
