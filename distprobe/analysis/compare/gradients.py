"""Compares what msprobe's files hold: directions, and a few figures for each gradient."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.result import SIMILARITIES, TOTAL
from distprobe.analysis.compare.sides import Side
from distprobe.analysis.msprobe.captured import captured_gradients
from distprobe.analysis.msprobe.dump import Dump, dumped_gradients
from distprobe.analysis.msprobe.gradient import ByRank, Gradient
from distprobe.format.schema import SUMMARY

# One parameter's gradient in A and in B: one pair, or several if the ranks hold different
# gradients.
Couples = list[tuple[Gradient, Gradient]]

_BATCH_ROWS = 20_000


def _read(side: Side, steps: list[int], hashed: bool) -> Iterator[tuple[int, ByRank]]:
    if isinstance(side.source, Dump):
        return dumped_gradients(side.source, steps)
    attempts = {step: side.attempts[step] for step in steps}
    return captured_gradients(side.source, attempts, hashed=hashed)


def _by_name(by_rank: ByRank) -> dict[str, dict[int, Gradient]]:
    held: dict[str, dict[int, Gradient]] = defaultdict(dict)
    for rank, gradients in by_rank.items():
        for gradient in gradients:
            held[gradient.name][rank] = gradient
    return held


def _distinct(held: dict[int, Gradient]) -> list[Gradient]:
    """The ranks' gradients, with identical replicas counted once."""
    copies: dict[str, Gradient] = {}
    for g in held.values():
        copies.setdefault(repr((g.shape, g.max, g.min, g.norm, g.md5)), g)
    return list(copies.values())


def _couples(a: dict[int, Gradient], b: dict[int, Gradient]) -> Couples:
    """Pair two runs' gradients: by rank if both have the same ranks, and otherwise in order."""
    ours, theirs = _distinct(a), _distinct(b)
    if a.keys() == b.keys() and len(ours) + len(theirs) > 2:
        return [(a[rank], b[rank]) for rank in a]
    if len(ours) == len(theirs):
        return list(zip(ours, theirs, strict=True))
    if 1 in (len(ours), len(theirs)) and len({g.shape for g in ours + theirs}) == 1:
        return [(x, y) for x in ours for y in theirs]
    return []


def _coupled(
    a: Side, b: Side, pairs: list[Pair], steps: list[int], hashed: bool
) -> Iterator[tuple[int, dict[str, tuple[str, Couples]]]]:
    """For each step and each name in A, in model order: its name in B and its paired gradients."""
    renamed = {pair.a.name: pair.b.name for pair in pairs if pair.a.kind == "grad"}
    both = zip(_read(a, steps, hashed), _read(b, steps, hashed), strict=True)
    for (step, ours), (_, theirs) in both:
        others = _by_name(theirs)
        yield (
            step,
            {
                name: (renamed[name], _couples(held, others[renamed[name]]))
                for name, held in _by_name(ours).items()
                if renamed.get(name) in others
            },
        )


def _has_directions(side: Side) -> bool:
    return isinstance(side.source, Dump) or side.source.folder.tensors.is_dir()


def similarities(a: Side, b: Side, pairs: list[Pair], steps: list[int]) -> pa.Table:
    """The share of equal directions in each gradient, and in all of a step's together."""
    batches = []
    if not (_has_directions(a) and _has_directions(b)):
        steps = []
    for step, coupled in _coupled(a, b, pairs, steps, hashed=False):
        counts: list[tuple[str | None, str, int, int]] = []
        for name, (_, couples) in coupled.items():
            found = [
                (int(np.count_nonzero(x.directions() == y.directions())), math.prod(x.shape))
                for x, y in couples
                if x.directions and y.directions and x.shape == y.shape
            ]
            if found:
                equal, sizes = zip(*found, strict=True)
                counts.append((name, couples[0][0].param_name, sum(equal), sum(sizes)))
        if counts:
            counts.append((None, TOTAL, sum(c[2] for c in counts), sum(c[3] for c in counts)))
            rows = [(step, *row, row[2] / max(row[3], 1)) for row in counts]
            batches.append(pa.record_batch([*map(list, zip(*rows, strict=True))], SIMILARITIES))
    return pa.Table.from_batches(batches, SIMILARITIES).combine_chunks()


def _row(step: int, name: str, seq: int, gradients: list[Gradient], hashed: bool) -> dict:
    """One row in the summary's columns, for the concatenation of `gradients`."""
    row = {"attempt": 0, "step": step, "kind": "grad", "name": name, "slot": "", "first_rank": 0}
    row |= {"seq": seq, "layout": "global", "n_calls": 1}
    norms = [g.norm for g in gradients if g.norm is not None]
    if not gradients or len(norms) < len(gradients):
        return row | {"complete": False}
    numel, l2 = sum(math.prod(g.shape) for g in gradients), math.hypot(*norms)
    row |= {"complete": True, "numel": numel, "global_shape": gradients[0].shape}
    row["compute_dtype"] = gradients[0].compute_dtype
    if hashed:
        row["fingerprint"] = "".join(str(g.md5) for g in gradients)
    extremes = [x for g in gradients for x in (g.max, g.min) if x is not None]
    # The files tell whether there is a NaN or an Inf, and not how many.
    has_nan = any(map(math.isnan, norms))
    has_inf = any(map(math.isinf, extremes if len(extremes) == 2 * len(norms) else norms))
    row |= {"n_nan": int(has_nan), "n_inf": int(has_inf and not has_nan)}
    # A norm that overflowed in float16 says nothing of the values.
    if math.isfinite(l2) and extremes:
        row |= {"l2": l2, "rms": l2 / math.sqrt(max(numel, 1))}
        row |= {"max": max(extremes), "min": min(extremes)}
    return row


def as_summaries(
    a: Side, b: Side, pairs: list[Pair], steps: list[int]
) -> Iterator[tuple[list[int], pa.Table, pa.Table]]:
    """A few steps at a time, with both sides' gradients in the columns of a summary."""
    taken: list[int] = []
    rows: tuple[list[dict], list[dict]] = ([], [])
    for step, coupled in _coupled(a, b, pairs, steps, hashed=True):
        taken.append(step)
        # Backward makes gradients in about the reverse of the model's order.
        for seq, (name, (other, couples)) in enumerate(reversed(coupled.items())):
            hashed = all(x.md5 and y.md5 for x, y in couples)
            pair = [_row(step, name, seq, [x for x, _ in couples], hashed)]
            pair.append(_row(step, other, seq, [y for _, y in couples], hashed))
            for own, row in zip(rows, pair, strict=True):
                own.append(row if all("l2" in each for each in pair) else row | {"l2": None})
        if len(rows[0]) >= _BATCH_ROWS or step == steps[-1]:
            yield (
                taken,
                pa.Table.from_pylist(rows[0], SUMMARY),
                pa.Table.from_pylist(rows[1], SUMMARY),
            )
            taken, rows = [], ([], [])
