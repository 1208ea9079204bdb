"""Compares two runs: pairs their tensors, judges each step, and says what was left out."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from distprobe.analysis.compare.explain import difference
from distprobe.analysis.compare.history import History
from distprobe.analysis.compare.measure import Rows, Side, measure, read_side
from distprobe.analysis.compare.names import Matching, Pair, Tensor, match_names
from distprobe.analysis.compare.result import INCOMPLETE, POOLED, Comparison
from distprobe.analysis.compare.tolerance import Judge, Judged, rates_differ
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.patterns import parse_patterns
from distprobe.format.ranges import format_numbers, parse_ranges

if TYPE_CHECKING:
    from distprobe.analysis.run import Run


def check_tolerance(tolerance: Any) -> None:
    if tolerance is not None:
        if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
            raise ConfigError(
                f"tolerance is {tolerance!r}; expected a relative distance of 0 or more, such as 1e-3"
            )


def _span(steps: Any) -> str:
    text = format_numbers(steps)
    return text if len(text) <= 40 else f"{text[: text.rindex(',', 0, 30)]},...,{max(steps)}"


def common_steps(a: Any, b: Any) -> list[int]:
    """The steps of both, which must not be none."""
    if not (steps := sorted(set(a) & set(b))):
        raise InputError(
            f"the runs have no step in common: A has {_span(a) or 'none'} and B has "
            f"{_span(b) or 'none'}; capture the same steps in both"
        )
    return steps


def require_pairs(matching: Matching, a: list[Tensor], b: list[Tensor]) -> None:
    """Refuse runs that share no tensor but the values that they logged."""
    only_logged = all(pair.a.kind == "logged" for pair in matching.pairs)
    if matching.pairs and not (only_logged and matching.only_a and matching.only_b):
        return
    if matching.only_a and matching.only_b:
        ours, theirs = next(iter(matching.only_a.values())), next(iter(matching.only_b.values()))
        cause = f"A has names such as {ours!r} and B such as {theirs!r}; pair them with --map"
    else:
        kinds = [", ".join(dict.fromkeys(t.kind for t in side)) or "none" for side in (a, b)]
        cause = f"A has rows of {kinds[0]} and B of {kinds[1]}; capture the same in both"
    raise InputError(f"the runs have no tensor in common: {cause}")


def unmatched(tensors: Mapping[Tensor, str]) -> tuple[str, ...]:
    """Names on one side only, each once."""
    return tuple(
        dict.fromkeys(label + f" [{t.slot}]" * bool(t.slot) for t, label in tensors.items())
    )


def _left_out(a: Side, b: Side) -> Iterator[str]:
    for letter, own, other in (("A", a, b), ("B", b, a)):
        if steps := own.attempts.keys() - other.attempts.keys():
            yield f"only {letter} has step{'s' * (len(steps) > 1)} {_span(steps)}"
        known = {tensor.kind for tensor in other.tensors}
        if kinds := [*dict.fromkeys(t.kind for t in own.tensors if t.kind not in known)]:
            yield f"only {letter} has rows of {', '.join(kinds)}"
        if unreadable := own.run.unreadable:
            yield f"{len(unreadable)} of {letter}'s files cannot be read; `distprobe show` lists them"


def _remarks(rows: Rows, judged: Judged, pairs: list[Pair]) -> Iterator[tuple[str, str]]:
    """What is worth saying of one step, each under a key so that it is said once."""
    step = rows.step[0]
    for index in np.flatnonzero(rates_differ(rows) & rows.complete)[:1]:
        a, b = (f"{lr:.6g}".replace("nan", "none") for lr in (rows.lr_a[index], rows.lr_b[index]))
        name = pairs[rows.id[index]].label
        yield "lr", f"the learning rate differs from step {step}: {a} in A and {b} in B ({name})"
    if (rows.bounded & (judged.status > POOLED)).any():
        yield (
            "bounded",
            "some distances are only lower bounds, from statistics, and miss a change of order; "
            "capture both runs with sketches of one size",
        )
    for index in np.flatnonzero(judged.side_values):
        name = pairs[rows.id[index]].label
        yield (
            f"logged {name}",
            f"the logged value {name} differs from step {step}, and does not count "
            "since the gradients agree",
        )


def compare_runs(
    a: "Run",
    b: "Run",
    tolerance: float | None,
    names: Mapping[str, str],
    exclude: Any,
    steps: Any,
    attempts: tuple[int | None, int | None],
) -> Comparison:
    """See `Run.compare`."""
    check_tolerance(tolerance)
    chosen, patterns = parse_ranges(steps, "steps"), parse_patterns(exclude, "exclude")
    ours, theirs = read_side(a, attempts[0], chosen), read_side(b, attempts[1], chosen)
    common = common_steps(ours.attempts, theirs.attempts)
    matching = match_names(ours.tensors, theirs.tensors, names, patterns)
    require_pairs(matching, ours.tensors, theirs.tensors)
    pairs = matching.pairs
    judge, history = Judge(pairs, tolerance), History(pairs)
    first = first_unequal = None
    remarks: dict[str, str] = {}
    totals: Counter[int] = Counter()
    for rows in measure(ours, theirs, pairs, common):
        judged = judge.judge(rows)
        history.add(rows, judged)
        totals.update(dict(enumerate(np.bincount(judged.status).tolist())))
        if first is None and judged.first is not None:
            first = difference(rows, judged.first, pairs, judged.tolerance)
        if first_unequal is None and judged.first_unequal is not None:
            first_unequal = difference(rows, judged.first_unequal, pairs, judged.tolerance)
        remarks = dict(_remarks(rows, judged, pairs)) | remarks
    if not any(n for status, n in totals.items() if status > POOLED):
        raise InputError(f"the runs have nothing in common that can be compared: {_why(totals)}")
    notes = [*reversed(remarks.values()), *_left_out(ours, theirs)]
    if totals[INCOMPLETE]:
        notes.append(
            f"{totals[INCOMPLETE]:,} of {totals.total():,} rows lack a rank's piece in one run, "
            "and were not compared"
        )
    return Comparison(
        "diverged" if first else "close" if first_unequal else "identical",
        first,
        first_unequal,
        history.tensors(),
        history.overview(),
        unmatched(matching.only_a),
        unmatched(matching.only_b),
        tuple(notes),
    )


def _why(totals: Counter[int]) -> str:
    if totals[INCOMPLETE]:
        return "their tensors lack some ranks' pieces; capture every rank that holds one"
    if totals[POOLED]:
        return (
            "they split the batch differently, and all their rows depend on that; "
            "capture grads or params in both"
        )
    return "no tensor was captured at the same step in both"
