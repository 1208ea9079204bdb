"""Compares two runs: pairs their tensors, judges each step, and says what was left out."""

import math
from collections import Counter
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from distprobe.analysis.compare.explain import difference, left_out, step_remarks
from distprobe.analysis.compare.gradients import similarities
from distprobe.analysis.compare.history import History
from distprobe.analysis.compare.judge import Judge
from distprobe.analysis.compare.measure import Rows, measure
from distprobe.analysis.compare.names import Matching, Pair, Tensor, match_names
from distprobe.analysis.compare.operators import first_operator
from distprobe.analysis.compare.result import INCOMPLETE, POOLED, STATUSES, Comparison
from distprobe.analysis.compare.sides import Side, read_side, without_stages
from distprobe.analysis.msprobe.dump import Dump
from distprobe.analysis.reader import Reader
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.patterns import parse_patterns
from distprobe.format.ranges import parse_ranges
from distprobe.format.selection import ALWAYS_ON
from distprobe.format.wording import numbered

# With fewer opposite signs than this share, rounding or a noisy part of the tensor may be the
# cause.
_LEAST_OPPOSITE_SHARE = 0.1


def _check_common(a: Side, b: Side, matching: Matching) -> None:
    """Raise if the runs share no step or no tensor.

    If both runs have rows from probes, a logged loss in common is not enough.
    """
    probed = bool(a.captured and b.captured)
    ours, theirs = (side.captured if probed else set(side.attempts) for side in (a, b))
    if not ours & theirs:
        x, y = (numbered("step", steps) if steps else "none" for steps in (ours, theirs))
        raise InputError(
            f"the runs have no step in common: A has {x} and B has {y}; "
            "capture and compare the same steps in both"
        )
    if any(not probed or pair.a.kind not in ALWAYS_ON for pair in matching.pairs):
        return
    if matching.only_a and matching.only_b:
        x, y = next(iter(matching.only_a.values())), next(iter(matching.only_b.values()))
        cause = f"A has names such as {x!r} and B such as {y!r}; pair them with --map"
    else:
        kinds = [", ".join(dict.fromkeys(t.kind for t in side.tensors)) for side in (a, b)]
        cause = f"A has rows of {kinds[0]} and B of {kinds[1]}; capture and compare the same"
    raise InputError(f"the runs have no tensor in common: {cause}")


def _check_compared(overview: pa.Table, probed: bool) -> None:
    rows = [(row["kind"], STATUSES.index(row["status"])) for row in overview.to_pylist()]
    statuses = {status for kind, status in rows if not probed or kind not in ALWAYS_ON}
    if not statuses:
        cause = "no tensor was captured at the same step in both"
    elif statuses == {INCOMPLETE}:
        cause = "their tensors lack some ranks' pieces; capture every rank that holds one"
    elif all(status <= POOLED for _, status in rows):
        cause = (
            "they split the batch differently, and all their rows depend on that; "
            "capture grads or params in both"
        )
    else:
        return
    raise InputError(f"the runs have nothing in common that can be compared: {cause}")


def _unmatched(tensors: Mapping[Tensor, str]) -> tuple[str, ...]:
    # The slot of a saved weight is its checkpoint's path, which says nothing of the model.
    named = {t: label for t, label in tensors.items() if t.kind != "saved_param"}
    return tuple(dict.fromkeys(x + f" [{t.slot}]" * bool(t.slot) for t, x in named.items()))


def _distances_from_signs(shares: pa.Table, pairs: list[Pair]) -> dict[int, dict[int, float]]:
    """By step and pair, the distance that the share of opposite signs implies for normal values."""
    ids = {pair.label: index for index, pair in enumerate(pairs) if pair.a.kind == "grad"}
    found: dict[int, dict[int, float]] = {}
    for row in shares.filter(pc.field("similarity") < 1 - _LEAST_OPPOSITE_SHARE).to_pylist():
        if row["name"] in ids and row["numel"] >= 64:
            angle = math.pi * (1 - row["similarity"])
            found.setdefault(row["step"], {})[ids[row["name"]]] = 2 * math.sin(angle / 2)
    return found


def _with_directions(rows: Rows, opposed: dict[int, float]) -> Rows:
    """The rows, with distances raised to what the signs imply.

    Without sketches, only the signs can show a matrix whose values have changed places.
    """
    distance = np.array([opposed.get(index, 0.0) for index in rows.id.tolist()])
    telling = rows.bounded & (rows.n_dims >= 2) & (distance > rows.distance)
    changed = {"distance": np.where(telling, distance, rows.distance)}
    return Rows(**vars(rows) | changed | {"bounded": rows.bounded & ~telling})


def compare_runs(
    a: Reader | Dump,
    b: Reader | Dump,
    tolerance: float | None = None,
    names: Mapping[str, str] | None = None,
    exclude: Any = None,
    steps: Any = "all",
    attempts: tuple[int | None, int | None] = (None, None),
) -> Comparison:
    """See `Run.compare`."""
    if tolerance is not None:
        if not isinstance(tolerance, Real) or not 0 <= float(tolerance) < math.inf:
            raise ConfigError(
                f"tolerance is {tolerance!r}; expected a relative distance such as 1e-3, or 0"
            )
    chosen, patterns = parse_ranges(steps, "steps"), parse_patterns(exclude, "exclude")
    ours, theirs = read_side(a, attempts[0], chosen), read_side(b, attempts[1], chosen)
    if isinstance(a, Dump) or isinstance(b, Dump):
        ours, theirs = without_stages(ours), without_stages(theirs)
    matching = match_names(ours.tensors, theirs.tensors, names or {}, patterns)
    _check_common(ours, theirs, matching)
    pairs, common = matching.pairs, sorted(ours.attempts.keys() & theirs.attempts.keys())
    shares = similarities(ours, theirs, pairs, common)
    opposed = _distances_from_signs(shares, pairs)
    judge, history = Judge(pairs, tolerance), History(pairs)
    first = first_unequal = None
    remarks: dict[str, str] = {}
    totals: Counter[int] = Counter()
    for rows in measure(ours, theirs, pairs, common):
        if rows.step[0] in opposed:
            rows = _with_directions(rows, opposed[rows.step[0]])
        judged = judge.judge(rows)
        history.add(rows, judged)
        totals.update(dict(enumerate(np.bincount(judged.status).tolist())))
        for key, remark in step_remarks(rows, judged, pairs, agreed=first is None):
            remarks.setdefault(key, remark)
        if first is None and judged.first is not None:
            first = difference(rows, judged.first, pairs, judged.tolerance)
        if first_unequal is None and judged.first_unequal is not None:
            first_unequal = difference(rows, judged.first_unequal, pairs, judged.tolerance)
    overview = history.overview()
    _check_compared(overview, bool(ours.captured and theirs.captured))
    return Comparison(
        "diverged" if first else "close" if first_unequal else "identical",
        first,
        first_unequal,
        history.tensors(),
        overview,
        _unmatched(matching.only_a),
        _unmatched(matching.only_b),
        (*remarks.values(), *left_out(ours, theirs, totals)),
        shares,
        first_operator(ours, theirs, first.step if first else None, any_bit=first is None),
    )
