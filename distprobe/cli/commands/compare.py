"""`distprobe compare`: where two runs part, and how far apart their tensors are."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa

from distprobe.analysis.compare.result import Comparison
from distprobe.analysis.compare.runs import compare_runs
from distprobe.analysis.export.places import check_outside_data
from distprobe.analysis.msprobe.dump import Dump, find_dump
from distprobe.analysis.msprobe.similarities import write_similarities
from distprobe.analysis.reader import Reader, read_run
from distprobe.cli.compare_text import print_comparison
from distprobe.cli.output import jsonable
from distprobe.cli.overview import Line
from distprobe.format.errors import ConfigError
from distprobe.format.wording import shell_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("a", metavar="A", help="a run folder, or a dump_path of msprobe's gradient probe")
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
    add(
        "--output",
        type=lambda text: Path(text).expanduser(),
        metavar="DIR",
        help="write the shares of equal directions to DIR/similarities.csv",
    )
    add("--json", action="store_true", help="print the verdict and every tensor and step as JSON")


def _names(rules: list[str]) -> dict[str, str]:
    for rule in rules:
        if "=" not in rule:
            raise ConfigError(f"--map {rule!r} has no '='; write OLD=NEW, such as h=layers")
    return {old: new for old, _, new in (rule.rpartition("=") for rule in rules)}


def _root(source: Reader | Dump) -> Path:
    return source.root if isinstance(source, Dump) else source.folder.root


def _compare(args: argparse.Namespace) -> tuple[Comparison, list[Line]]:
    """The comparison, and the lines that say what its two sides are."""
    names, attempts = _names(args.map), args.attempts or (None, None)
    a = find_dump(args.a) or read_run(args.a)
    same = args.b is None or Path(args.b).expanduser().resolve() == _root(a)
    b = a if same else find_dump(args.b) or read_run(args.b)
    if args.b is None and not args.attempts:
        query = "SELECT DISTINCT attempt FROM summary ORDER BY 1"
        attempts = [] if isinstance(a, Dump) else a.sql(query)[0].to_pylist()[-2:]
        if len(attempts) < 2:
            raise ConfigError(f"{args.a} has no second attempt to compare; give another run as B")
    for source in (a, b):
        if args.output and isinstance(source, Reader):
            check_outside_data(source.folder, args.output)
    chosen = (attempts[0], attempts[1])
    return compare_runs(a, b, args.tolerance, names, args.exclude, args.step, chosen), [
        Line(letter, shell_path(_root(source)) + f", attempt {attempt}" * (attempt is not None))
        for letter, source, attempt in zip("AB", (a, b), chosen, strict=True)
    ]


def _print_json(comparison: Comparison) -> None:
    """A row a line, a batch at a time: two long runs have millions."""
    head = {
        "verdict": comparison.verdict,
        "first": comparison.first and asdict(comparison.first),
        "first_unequal": comparison.first_unequal and asdict(comparison.first_unequal),
        "first_operator": comparison.first_operator and asdict(comparison.first_operator),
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


def _rows(batch: pa.RecordBatch) -> Iterator[dict[str, Any]]:
    plain = [c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns]
    for values in zip(*(column.to_pylist() for column in plain), strict=True):
        yield dict(zip(batch.schema.names, values, strict=True))


def run(args: argparse.Namespace) -> int:
    comparison, sides = _compare(args)
    if args.output:
        written = write_similarities(comparison.similarities, args.output)
        sides.append(Line("wrote", shell_path(written.absolute())))
    if args.json:
        _print_json(comparison)
    else:
        print_comparison(comparison, sides, args.all)
    return int(comparison.verdict == "diverged")
