"""The text that `distprobe compare` prints."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from distprobe.analysis.compare.result import Comparison, Difference
from distprobe.cli.output import print_table, say
from distprobe.cli.overview import Line, print_lines
from distprobe.format.wording import count, some

Row = dict[str, Any]

_MOST_TENSORS = 6
_MOST_STEPS = 8
_MOST_COLUMNS = 6
_MOST_NAMES = 6
_UNCOMPARED = ("pooled", "incomplete")


def _figure(value: float | None, form: str = ".2g") -> str:
    return "-" if value is None else format(value, form)


def _cosine(value: float | None) -> str:
    return _figure(value, ".6f")


def _label(row: Row) -> str:
    return str(row["name"]) + f" [{row['slot']}]" * bool(row["slot"])


def _verdict(comparison: Comparison, n_tensors: int, everything: bool) -> Iterator[Line]:
    first, unequal = comparison.first, comparison.first_unequal
    steps = len(pc.unique(comparison.tensors["step"]))
    over = f"{count(n_tensors, 'tensor')} over {count(steps, 'step')}"
    yield Line("verdict", f"{comparison.verdict} ({over})", first is not None)
    if first:
        yield Line("first", f"step {first.step}, {first.kind} of {_label(asdict(first))}", True)
        yield Line("first", first.message, True)
        figures = f"distance {_figure(first.distance)}, tolerance {_figure(first.tolerance)}"
        yield Line("first", f"{figures}, cosine {_cosine(first.cosine)}", True)
    if unequal and unequal != first and unequal.distance != 0:
        place = f"step {unequal.step}, {unequal.kind} of {_label(asdict(unequal))}"
        yield Line("first bits", f"{place}: {unequal.message}")
    if operator := comparison.first_operator:
        yield Line("operator", f"step {operator.step}: {operator.message}", first is not None)
    for label, names in (("only in A", comparison.only_a), ("only in B", comparison.only_b)):
        if names:
            yield Line(label, some(names, len(names) if everything else _MOST_NAMES))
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
    rows = [row for row in step if row["status"] not in _UNCOMPARED]
    keys = [(row["kind"], row["name"], row["slot"]) for row in rows]
    at = keys.index((first.kind, first.name, first.slot))
    rows = rows[max(at - 3, 0) : at + 4]
    _title(f"step {first.step}, in the order of execution")
    print_table(
        ["kind", "name", "distance", "cosine", ""],
        [
            [r["kind"], _label(r), _figure(r["distance"]), _cosine(r["cosine"]), r["status"]]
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
        [[str(step), *(_figure(cells.get((step, kind))) for kind in kinds)] for step in steps],
        right=["step", *kinds],
    )


def _furthest(rows: list[Row], distance: Callable[[Row], Any], everything: bool) -> list[Row]:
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
                *(_figure(row[f"{which}_distance"]) for which in ("first", "last", "max")),
                "-" if row["max_step"] is None else str(row["max_step"]),
                _cosine(row["min_cosine"]),
                row["status"] + f"@{row['diverged_step']}" * (row["diverged_step"] is not None),
            ]
            for row in shown
        ],
        right=header[2:-1],
    )


def _print_pooled(rows: list[Row], everything: bool) -> None:
    each, seen = max(1, _MOST_TENSORS // len({row["kind"] for row in rows})), Counter[str]()
    shown = []
    for row in rows:
        seen[row["kind"]] += 1
        if everything or seen[row["kind"]] <= each:
            shown.append(row)
    _title("pooled statistics at the first step: the runs split these differently, so none counts")
    columns = {f"{x} in {side.upper()}": f"{x}_{side}" for x in ("rms", "mean") for side in "ab"}
    print_table(
        ["kind", "name", *columns],
        [
            [row["kind"], _label(row), *(_figure(row[key], ".6g") for key in columns.values())]
            for row in shown
        ],
        right=columns,
    )
    if len(shown) < len(rows):
        say(f"and {len(rows) - len(shown):,} more; --all lists them", "dim")


def _print_similarities(shares: pa.Table, everything: bool) -> None:
    steps = pc.unique(shares["step"]).to_pylist()
    steps = steps if everything else _spread(steps, _MOST_COLUMNS)
    by_name: dict[str | None, dict[int, float]] = {}
    for row in shares.filter(pc.field("step").isin(steps)).to_pylist():
        by_name.setdefault(row["name"], {})[row["step"]] = row["similarity"]
    total = by_name.pop(None)
    rows = [{"name": name, "shares": own} for name, own in by_name.items()]
    shown = _furthest(rows, lambda row: -min(row["shares"].values()), everything)
    of = f" (the {len(shown)} lowest of {len(rows):,}; --output DIR writes them all)"
    _title(f"share of equal directions, by step{of * (len(shown) < len(rows))}")
    print_table(
        ["name", *map(str, steps)],
        [
            [row["name"], *(_figure(row["shares"].get(step), ".6f") for step in steps)]
            for row in (*shown, {"name": "total, weighted by size", "shares": total})
        ],
        right=[*map(str, steps)],
    )


def print_comparison(comparison: Comparison, sides: list[Line], everything: bool) -> None:
    """Print the verdict, and the tables that bear it out."""
    overview = comparison.overview.to_pylist()
    compared = [row for row in overview if row["status"] not in _UNCOMPARED]
    print_lines([*sides, *_verdict(comparison, len(compared), everything)], everything=True)
    if comparison.first:
        _print_around_first(comparison, comparison.first)
    if comparison.verdict != "identical":
        _print_over_time(comparison, everything)
    if comparison.verdict != "identical" or everything:
        _print_tensors(compared, everything)
    if comparison.similarities:
        _print_similarities(comparison.similarities, everything)
    if pooled := [row for row in overview if row["status"] == "pooled"]:
        _print_pooled(pooled, everything)
