"""`distprobe compare`: where two runs part, and how far apart their tensors are."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distprobe.analysis.compare.result import Comparison, Difference
from distprobe.analysis.run import read_run
from distprobe.cli.output import count, jsonable, print_table, say
from distprobe.cli.overview import Line, print_lines, shell_path
from distprobe.format.errors import ConfigError
from distprobe.format.folder import open_folder

Row = dict[str, Any]

_MOST_TENSORS = 6
_MOST_STEPS = 10
_MOST_NAMES = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a run folder")
    add("b", metavar="B", nargs="?", help="another; without it, A's last two attempts are compared")
    add("--tolerance", type=float, metavar="T", help="the relative distance that counts as close")
    add(
        "--map",
        action="append",
        default=[],
        metavar="OLD=NEW",
        help="pair A's names that start with OLD with B's that start with NEW; may be repeated",
    )
    add("--exclude", metavar="NAMES", help="leave out these tensors: globs, or re: and a regex")
    add("--step", default="all", help="only these steps, such as 7, 100- or 0-99:10")
    add("--attempts", type=int, nargs=2, metavar=("M", "N"), help="attempt M of A and N of B")
    add("--all", action="store_true", help="list every tensor, step and name")
    add("--json", action="store_true", help="print the verdict and every tensor and step as JSON")


def _names(rules: list[str]) -> dict[str, str]:
    for rule in rules:
        if "=" not in rule:
            raise ConfigError(f"--map {rule!r} has no '='; write OLD=NEW, such as h=layers")
    return {old: new for old, _, new in (rule.rpartition("=") for rule in rules)}


def _compare(args: argparse.Namespace) -> tuple[Comparison, list[Line]]:
    """The comparison, and the lines that say what its two sides are."""
    names, attempts = _names(args.map), args.attempts or (None, None)
    a = read_run(args.a)
    b = a if args.b is None or open_folder(args.b) == a.folder else read_run(args.b)
    if args.b is None and not args.attempts:
        attempts = a.sql("SELECT DISTINCT attempt FROM summary ORDER BY 1")[0].to_pylist()[-2:]
        if len(attempts) < 2:
            raise ConfigError(f"{args.a} has no second attempt to compare; give another run as B")
    comparison = a.compare(
        b,
        tolerance=args.tolerance,
        names=names,
        exclude=args.exclude,
        steps=args.step,
        attempts=(attempts[0], attempts[1]),
    )
    return comparison, [
        Line(letter, shell_path(run.folder.root) + f", attempt {attempt}" * (attempt is not None))
        for letter, run, attempt in zip("AB", (a, b), attempts, strict=True)
    ]


def _print_json(comparison: Comparison) -> None:
    """A row a line, a batch at a time: two long runs have millions."""
    head = {
        "verdict": comparison.verdict,
        "first": comparison.first and asdict(comparison.first),
        "first_unequal": comparison.first_unequal and asdict(comparison.first_unequal),
        **{key: getattr(comparison, key) for key in ("only_a", "only_b", "notes")},
    }
    write = sys.stdout.write
    write(json.dumps(jsonable(head), indent=2).removesuffix("\n}"))
    for key in ("similarities", "tensors"):
        write(f',\n  "{key}": [')
        batches = getattr(comparison, key).to_batches(8192)
        for index, row in enumerate(row for batch in batches for row in _rows(batch)):
            try:
                text = json.dumps(row, allow_nan=False)
            except ValueError:
                text = json.dumps(jsonable(row))
            write(f"{',' * (index > 0)}\n    {text}")
        write("\n  ]")
    write("\n}\n")


def _rows(batch: pa.RecordBatch) -> Iterator[Row]:
    plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
    for values in zip(*(column.to_pylist() for column in plain), strict=True):
        yield dict(zip(batch.schema.names, values, strict=True))


def _short(value: float | None) -> str:
    return "-" if value is None else f"{value:.2g}"


def _cosine(value: float | None) -> str:
    return "-" if value is None else f"{value:.6f}"


def _label(row: Row) -> str:
    return str(row["name"]) + f" [{row['slot']}]" * bool(row["slot"])


def _place(found: Difference) -> str:
    return f"step {found.step}, {found.kind} of {_label(asdict(found))}: {found.message}"


def _verdict(comparison: Comparison, everything: bool) -> Iterator[Line]:
    first, unequal = comparison.first, comparison.first_unequal
    counted = [
        s for s in comparison.overview["status"].to_pylist() if s not in ("pooled", "incomplete")
    ]
    steps = len(pc.unique(comparison.tensors["step"]))
    over = f"{count(len(counted), 'tensor')} over {count(steps, 'step')}"
    yield Line("verdict", f"{comparison.verdict} ({over})", first is not None)
    if first:
        yield Line("first", _place(first), True)
        figures = f"distance {_short(first.distance)}, tolerance {_short(first.tolerance)}"
        yield Line("first", f"{figures}, cosine {_cosine(first.cosine)}", True)
    if unequal and unequal != first:
        yield Line("bits differ", f"from {_place(unequal)}")
    for label, names in (("only in A", comparison.only_a), ("only in B", comparison.only_b)):
        if names:
            shown = names if everything else names[:_MOST_NAMES]
            more = f" and {len(names) - len(shown)} more" * (len(names) > len(shown))
            yield Line(label, ", ".join(shown) + more)
    if comparison.only_a and comparison.only_b:
        yield Line("note", "--map OLD=NEW pairs a name in A with one in B")
    for note in comparison.notes:
        yield Line("note", note)


def _title(text: str) -> None:
    say()
    say(text, "bold cyan")


def _print_around_first(comparison: Comparison, first: Difference) -> None:
    """The rows just before and after the first, which show where the distance leaps."""
    step = comparison.tensors.filter(pc.field("step") == first.step).to_pylist()
    rows = [row for row in step if row["status"] not in ("pooled", "incomplete")]
    keys = [(row["kind"], row["name"], row["slot"]) for row in rows]
    at = keys.index((first.kind, first.name, first.slot))
    rows = rows[max(at - 3, 0) : at + 4]
    _title(f"step {first.step}, in the order of execution")
    print_table(
        ["kind", "name", "distance", "cosine", ""],
        [
            [r["kind"], _label(r), _short(r["distance"]), _cosine(r["cosine"]), r["status"]]
            for r in rows
        ],
        right=("distance", "cosine"),
        styles=["yellow" if row["status"] == "diverged" else "" for row in rows],
    )


def _spread(items: list[int], most: int) -> list[int]:
    if len(items) <= most:
        return items
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


def _print_over_time(comparison: Comparison, everything: bool) -> None:
    tensors = comparison.tensors
    steps = pc.unique(tensors["step"]).to_pylist()
    if not everything:
        at = steps.index(comparison.first.step) if comparison.first else 0
        steps = sorted({*_spread(steps, _MOST_STEPS), *steps[max(at - 1, 0) : at + 2]})
        tensors = tensors.filter(pc.field("step").isin(steps))
    counted = tensors.filter(pc.field("status").isin(["identical", "close", "diverged"]))
    largest = counted.group_by(["step", "kind"], use_threads=False).aggregate([("distance", "max")])
    cells = {(row["step"], row["kind"]): row["distance_max"] for row in largest.to_pylist()}
    kinds = [*dict.fromkeys(kind for _, kind in cells)]
    _title("largest distance, by step")
    print_table(
        ["step", *kinds],
        [[str(step), *(_short(cells.get((step, kind))) for kind in kinds)] for step in steps],
        right=["step", *kinds],
    )


def _furthest(rows: list[Row], distance: Any, everything: bool) -> list[Row]:
    """The rows with the largest `distance`, kept in their order."""
    order = sorted(range(len(rows)), key=lambda index: distance(rows[index]), reverse=True)
    return [rows[index] for index in sorted(order if everything else order[:_MOST_TENSORS])]


def _print_tensors(rows: list[Row], everything: bool) -> None:
    def interest(row: Row) -> tuple:
        return row["status"] == "diverged", row["status"] != "noise", row["max_distance"] or 0

    shown = _furthest(rows, interest, everything)
    of = f"the {len(shown)} furthest apart of {len(rows):,} tensors; --all lists them"
    _title(f"distance of each tensor{f' ({of})' * (len(shown) < len(rows))}")
    header = ["kind", "name", "first", "last", "largest", "at step", "least cosine", ""]
    print_table(
        header,
        [
            [
                *(row["kind"], _label(row)),
                *(_short(row[f"{which}_distance"]) for which in ("first", "last", "max")),
                "-" if row["max_step"] is None else str(row["max_step"]),
                _cosine(row["min_cosine"]),
                row["status"] + f"@{row['diverged_step']}" * (row["diverged_step"] is not None),
            ]
            for row in shown
        ],
        right=header[2:-1],
    )


def _print_pooled(rows: list[Row], everything: bool) -> None:
    # The largest gaps would be gradients that scale with the split, so each kind gets its turn.
    by_kind = [list(group) for _, group in groupby(sorted(rows, key=_kind), key=_kind)]
    each = max(1, _MOST_TENSORS // len(by_kind))
    shown = rows if everything else [r for r in rows if any(r in g[:each] for g in by_kind)]
    _title("pooled statistics at the first step: the runs split these differently, so none counts")
    columns = {
        "rms in A": "rms_a",
        "rms in B": "rms_b",
        "mean in A": "mean_a",
        "mean in B": "mean_b",
    }
    print_table(
        ["kind", "name", *columns],
        [
            [row["kind"], _label(row)]
            + ["-" if row[key] is None else f"{row[key]:.6g}" for key in columns.values()]
            for row in shown
        ],
        right=columns,
    )
    if len(shown) < len(rows):
        say(f"and {len(rows) - len(shown):,} more; --all lists them", "dim")


def _kind(row: Row) -> str:
    return str(row["kind"])


def run(args: argparse.Namespace) -> int:
    comparison, sides = _compare(args)
    if args.json:
        _print_json(comparison)
        return int(comparison.verdict == "diverged")
    print_lines([*sides, *_verdict(comparison, args.all)], everything=True)
    overview = comparison.overview.to_pylist()
    if comparison.first:
        _print_around_first(comparison, comparison.first)
    if comparison.verdict != "identical":
        _print_over_time(comparison, args.all)
    if comparison.verdict != "identical" or args.all:
        _print_tensors(
            [r for r in overview if r["status"] not in ("pooled", "incomplete")], args.all
        )
    if pooled := [row for row in overview if row["status"] == "pooled"]:
        _print_pooled(pooled, args.all)
    return int(comparison.verdict == "diverged")
