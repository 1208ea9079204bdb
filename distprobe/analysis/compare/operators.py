"""Finds the first operator whose result differs between two runs."""

from dataclasses import replace

import numpy as np

from distprobe.analysis.compare.result import Difference
from distprobe.analysis.compare.sides import Side
from distprobe.analysis.operators import Row, operator_in_words, operators_of
from distprobe.analysis.reader import Reader

_COLUMNS = "shape, dtype, fingerprint, sketch, l2, n_nan, n_inf"
# Beyond these distances, a result differs by more than another kernel's rounding would explain.
_FAR, _FAR_IN_16_BITS = 1e-4, 3e-2


def _distance(a: Row, b: Row) -> float:
    if a["fingerprint"] is not None and a["fingerprint"] == b["fingerprint"]:
        return 0.0
    if (a["n_nan"], a["n_inf"]) != (b["n_nan"], b["n_inf"]):
        return 1.0
    gap = abs(a["l2"] - b["l2"]) if a["l2"] is not None and b["l2"] is not None else 0.0
    # Another layout of the same values has another sketch, and the same norm.
    if a["shape"] == b["shape"] and a["sketch"] and len(a["sketch"]) == len(b["sketch"] or ()):
        gap = max(gap, float(np.linalg.norm(np.subtract(a["sketch"], b["sketch"]))))
    return gap / (max(a["l2"] or 0, b["l2"] or 0) or 1)


def _first(ours: list[Row], theirs: list[Row], any_bit: bool) -> Difference | None:
    by_key = [{(row["name"], row["slot"]): row for row in rows} for rows in (ours, theirs)]
    for a in ours:
        if (b := by_key[1].get((a["name"], a["slot"]))) is None:
            continue
        far = _FAR_IN_16_BITS if "16" in a["dtype"] + b["dtype"] else _FAR
        distance = _distance(a, b)
        unequal = a["shape"] == b["shape"] and a["fingerprint"] != b["fingerprint"]
        if not (distance > far or (any_bit and unequal)):
            continue
        # If an operator that only one run has feeds this one, the runs part there.
        own = [_only_here(a, ours, by_key[1]), _only_here(b, theirs, by_key[0])]
        runs = [
            f"{n} runs {operator_in_words(row)}" for n, row in zip("AB", own, strict=True) if row
        ]
        size = f"by {distance:.2g} of its size" if distance else "in its bits"
        message = f"the result of {operator_in_words(a)} differs {size}"
        if runs:
            message = f"only {', and only '.join(runs)}; after that, {message}"
        at = own[0] or own[1] or a
        return Difference(
            a["step"], "operator", at["name"], at["slot"], distance, None, far, message
        )
    return None


def _only_here(row: Row, rows: list[Row], other: dict[tuple[str, str], Row]) -> Row | None:
    """The first of the operators that lead to `row` and that the other run lacks, if any does."""
    lone = {each["number"]: each for each in rows if (each["name"], each["slot"]) not in other}
    found = None
    while earlier := [lone[n] for n in row["inputs"] if n in lone]:
        found = row = earlier[0]
    return found


def first_operator(a: Side, b: Side, step: int | None, any_bit: bool) -> Difference | None:
    """The first that differs, in the steps up to `step`. Each rank is held against its namesake."""
    if not (isinstance(a.source, Reader) and isinstance(b.source, Reader)):
        return None
    query = "SELECT DISTINCT step FROM summary WHERE kind = 'operator'"
    steps = [set(source.sql(query)["step"].to_pylist()) for source in (a.source, b.source)]
    for number in sorted(steps[0] & steps[1] & a.attempts.keys() & b.attempts.keys()):
        query = f"SELECT DISTINCT rank FROM shards WHERE kind = 'operator' AND step = {number}"
        ranks = [set(source.sql(query)["rank"].to_pylist()) for source in (a.source, b.source)]
        if step is not None and number > step + 1:
            break
        found = []
        for rank in sorted(ranks[0]) if ranks[0] == ranks[1] else ():
            ours = operators_of(a.source, a.attempts[number], number, rank, _COLUMNS)
            theirs = operators_of(b.source, b.attempts[number], number, rank, _COLUMNS)
            first = _first(ours, theirs, False) or (_first(ours, theirs, True) if any_bit else None)
            if first:
                keys = [(row["name"], row["slot"]) for row in ours]
                key = (first.name, first.slot)
                found.append((keys.index(key) if key in keys else 0, rank, first))
        if found:
            _, rank, first = min(found, key=lambda each: each[:2])
            where = f", on rank {rank}" if len(ranks[0]) > 1 or rank else ""
            return replace(first, message=first.message + where)
    return None
