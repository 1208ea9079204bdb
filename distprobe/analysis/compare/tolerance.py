"""How much of a distance rounding explains, step by step. docs/compare.md gives the reasons."""

import math
from dataclasses import dataclass

import numpy as np

from distprobe.analysis.compare.measure import Rows
from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.result import (
    CLOSE,
    DIVERGED,
    IDENTICAL,
    INCOMPLETE,
    NOISE,
    POOLED,
)

# Rounding in one step may be this many times the largest in any step before it.
GROWTH = 10.0
# An input that rounds to the other side of a ReLU, or of the sign that Adam takes, changes one
# element entirely. A drift of d does that to a share d of them, which is a distance of sqrt(d).
KINK_FIRST_STEP, KINK_LATER = 4.0, 60.0
# Rounding turns a tensor far more than it stretches it.
STRETCH = 3.0
# A bias's gradient sums the same terms as its weight's, and may cancel to nothing.
SIBLING_SHARE, MEDIAN_SHARE = 1 / 4, 1 / 64

_GRADIENTS = ("grad", "unclipped_grad", "local_grad")
_OPTIMIZER = ("update", "optimizer_state", "saved_param")
_WEIGHTS = ("param", "buffer")


@dataclass(frozen=True)
class Limits:
    """Tolerances at the first step, and the most that they may grow to."""

    forward: float
    backward: float
    ceiling: float


def limits_for(roundoff: float) -> Limits:
    """float32 rounds every term of a long sum. The 16-bit types round once, but coarsely."""
    if roundoff <= 2**-24:
        return Limits(2e-5, 1e-4, 0.25)
    return Limits(min(8 * roundoff, 0.25), min(32 * roundoff, 0.45), 0.45)


@dataclass(frozen=True)
class Judged:
    """For each row of a step, its status and the tolerance that it was held to."""

    status: np.ndarray
    tolerance: np.ndarray
    # The row at which the step parts, if it does.
    first: int | None
    # The first row that counts and is not equal.
    first_unequal: int | None
    # Scalars that the job logged, which differ although its gradients agree.
    side_values: np.ndarray


def _codes(keys: list) -> np.ndarray:
    known: dict = {}
    return np.array([known.setdefault(key, len(known)) for key in keys])


def _medians(values: np.ndarray, groups: np.ndarray, among: np.ndarray) -> np.ndarray:
    """For each row, the lower median of the rows of its group that are `among` those to use."""
    sizes = np.bincount(groups[among], minlength=groups.max() + 1)
    ordered = np.append(values[among][np.lexsort((values[among], groups[among]))], 0.0)
    middle = np.where(sizes > 0, np.cumsum(sizes) - sizes + (sizes - 1) // 2, -1)
    return ordered[middle][groups]


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


def rates_differ(rows: Rows) -> np.ndarray:
    """The rows whose parameter has another learning rate in each run, or one in only one."""
    return ~np.isclose(rows.lr_a, rows.lr_b, rtol=1e-6, atol=0, equal_nan=True)


class Judge:
    """Follows two runs through their steps, and remembers how far rounding has moved them."""

    def __init__(self, pairs: list[Pair], tolerance: float | None) -> None:
        tensors = [pair.a for pair in pairs]
        kinds = np.array([tensor.kind for tensor in tensors])
        self._is = {
            "input": kinds == "input",
            "logged": kinds == "logged",
            "activation": kinds == "activation",
            "gradient": np.isin(kinds, _GRADIENTS),
            "backward": np.char.endswith(kinds, "grad"),
            "optimizer": np.isin(kinds, _OPTIMIZER),
            "weight": np.isin(kinds, _WEIGHTS),
        }
        self._group = _codes([(t.kind, t.slot) for t in tensors])
        self._module = _codes(
            [(t.kind, t.slot, t.first_rank, t.name.rpartition(".")[0]) for t in tensors]
        )
        self._name = _codes([(t.name, t.first_rank) for t in tensors])
        self._fixed = tolerance
        self._step: int | None = None
        self._roundoff = 0.0
        # Whether rounding may have made the two sets of weights differ.
        self._rounded = False
        self._same_rates = True
        self._drift = 0.0
        self._own_drift = np.zeros(len(pairs))
        self._own_error = np.zeros(len(pairs))
        self._usual_rms = np.zeros(len(pairs))
        self._noise = np.zeros(len(pairs), bool)

    def judge(self, rows: Rows) -> Judged:
        """Judge the next step."""
        kind = Rows(**{name: flags[rows.id] for name, flags in self._is.items()})
        status = self._sort_out(rows, kind)
        counted = status == CLOSE
        computed = counted & ~kind.logged
        self._roundoff = rows.roundoff.max(initial=max(self._roundoff, 2**-24), where=computed)
        limits = limits_for(self._roundoff)
        rms = np.nan_to_num(np.fmax(rows.rms_a, rows.rms_b), posinf=0)
        floor = self._floor(rows, kind, rms, counted)
        noise = counted & self._find_noise(rows, kind, rms, floor * limits.backward)
        live = counted & ~noise
        distance = rows.distance
        if self._fixed is None:
            stretch = np.where(rows.numel >= 64, STRETCH * rows.gap, 0) * (distance > 0)
            # The error of a tensor that happens to be small now is still of the usual size.
            scale = np.maximum.reduce([rms, floor, self._usual_rms[rows.id]])
            distance = np.maximum(distance, stretch) * rms / np.where(scale > 0, scale, 1)
        if self._step is None:
            self._join_late(rows, kind, live, limits)
        tolerance = self._tolerance(rows, kind, distance, live, limits)
        error = rows.distance * rms
        over = live & (distance > tolerance)
        excused = over & self._amplified(rows, kind, error, distance, tolerance, live)
        over = over & ~excused | counted & self._unlike(rows, kind)
        side_values = over & kind.logged & (rows.n_dims == 0)
        if not (live & kind.gradient).any() or (over & ~side_values).any():
            side_values[:] = False
        status[noise | excused] = NOISE
        status[counted & rows.equal] = IDENTICAL
        status[over] = DIVERGED
        status[side_values] = NOISE
        first = self._origin(rows, over & ~side_values, live & ~excused, distance)
        if first is not None:
            status[first] = DIVERGED
        unequal = counted & ~rows.equal
        if first is None:
            self._remember(rows, kind, distance, error, live, unequal)
        usual = self._usual_rms[rows.id]
        self._usual_rms[rows.id] = np.where(counted, usual + (rms - usual) / 8, usual)
        self._step = int(rows.step[0])
        shown = np.where(status >= IDENTICAL, tolerance, np.nan)
        return Judged(status, shown, first, _first(unequal), side_values)

    def _sort_out(self, rows: Rows, kind: Rows) -> np.ndarray:
        """CLOSE for the rows that can be held against each other."""
        per_batch = kind.input | kind.activation | kind.logged
        # An expert's share of the tokens moves with rounding, and tensor parallelism cuts
        # activations in more than one way. Only then is another shape no difference.
        sure = kind.input | (rows.whole_per_rank & (not self._rounded) & kind.activation)
        reshaped = (per_batch | rows.pooled | kind.backward & ~kind.gradient) & ~rows.same_shape
        alike = rows.same_split & (~reshaped | sure)
        if (rows.complete & ~rows.same_split & (kind.input | kind.activation)).any():
            # A job that accumulates may well log the loss of one micro-batch.
            alike &= ~kind.logged | (rows.n_dims > 0)
        status = np.where(rows.complete, np.where(alike, CLOSE, POOLED), INCOMPLETE)
        overflows = kind.backward & rows.scaled
        if (rows.nan_a + rows.inf_a)[overflows].any() and (rows.nan_b + rows.inf_b)[
            overflows
        ].any():
            # Both scalers skip this step. Which elements overflowed is a matter of rounding.
            status[kind.backward & (status == CLOSE) & ~rows.equal] = NOISE
        return status

    def _floor(self, rows: Rows, kind: Rows, rms: np.ndarray, counted: np.ndarray) -> np.ndarray:
        """The size of the terms that each tensor was summed from, as its neighbours show it."""
        related = counted & ~(kind.input | kind.logged | rows.whole_numbers) & (rms > 0)
        modules = self._module[rows.id]
        largest = np.zeros(len(self._module))
        np.maximum.at(largest, modules[related], rms[related])
        is_vector = (rows.n_dims < 2) & (kind.gradient | kind.optimizer | kind.weight)
        sibling = np.where(is_vector, SIBLING_SHARE * largest[modules], 0)
        median = MEDIAN_SHARE * _medians(rms, self._group[rows.id], related)
        return np.where(related, np.maximum(sibling, median), 0)

    def _find_noise(
        self, rows: Rows, kind: Rows, rms: np.ndarray, rounding: np.ndarray
    ) -> np.ndarray:
        """Gradients no larger than their own rounding, and what the optimizer makes of those."""
        names = self._name[rows.id]
        noise = kind.weight & self._noise[names] & self._rounded
        seen = kind.gradient & (rms > 0) & rows.same_split & rows.complete
        self._noise[names[seen]] = (rms < rounding)[seen]
        return noise | (kind.gradient | kind.optimizer) & self._noise[names]

    def _join_late(self, rows: Rows, kind: Rows, live: np.ndarray, limits: Limits) -> None:
        """Rounding has had the steps before the first that both runs captured."""
        weights = live & kind.weight
        witnesses = rows.equal[weights] if weights.any() else rows.equal[live & ~kind.input][:1]
        if rows.step[0] > 0 and 2 * witnesses.sum() < len(witnesses):
            self._rounded, self._drift, self._step = True, self._roundoff, 0

    def _tolerance(
        self, rows: Rows, kind: Rows, distance: np.ndarray, live: np.ndarray, limits: Limits
    ) -> np.ndarray:
        if self._fixed is not None:
            return np.full(len(distance), self._fixed)
        skipped = 0 if self._step is None else max(int(rows.step[0]) - self._step - 1, 0)
        drift = np.maximum(self._drift, self._own_drift[rows.id])
        base = np.where(kind.backward | kind.optimizer, limits.backward, limits.forward)
        tight = np.maximum(base, GROWTH * math.sqrt(1 + skipped) * drift)
        rounded = self._rounded_before(rows, live)
        reach = KINK_LATER if self._rounded else KINK_FIRST_STEP
        kink = reach * math.sqrt(max(self._drift, self._roundoff))
        # A kink spares the gradients that backward makes before it. A change in forward does not.
        gradients, activations = live & kind.gradient, live & kind.activation
        witnesses = np.flatnonzero(gradients & (np.fmax(rows.rms_a, rows.rms_b) > 0))[:3]
        if not witnesses.size:
            witnesses = np.flatnonzero(activations)[-1:]
        calm = (distance[witnesses] <= tight[witnesses]).any()
        unseen = self._rounded and (skipped or not gradients.any())
        loose = (kind.backward | kind.activation & self._rounded) & calm | unseen
        tolerance = np.where(rounded & loose & self._same_rates, np.maximum(tight, kink), tight)
        tolerance = np.minimum(tolerance, limits.ceiling)
        # Adam takes little more than the sign of its first gradients.
        level = np.minimum(distance, tolerance).max(initial=self._drift, where=gradients)
        stepped = np.maximum(tight, KINK_LATER * math.sqrt(max(level, self._roundoff)))
        moved = (kind.optimizer & rounded | kind.weight & self._rounded) & ~rates_differ(rows)
        tolerance = np.where(moved & self._same_rates, np.minimum(stepped, 1.0), tolerance)
        tolerance[kind.input] = limits.forward
        tolerance[kind.input & rows.whole_numbers] = 0
        return tolerance

    def _rounded_before(self, rows: Rows, live: np.ndarray) -> np.ndarray:
        """For each row, whether rounding may have reached what it was computed from."""
        inexact = live & ~rows.equal & ~self._is["logged"][rows.id]
        split = ~rows.same_split.all() or not self._is["gradient"][rows.id[live]].any()
        return (np.cumsum(inexact) > inexact) | self._rounded | split

    def _amplified(
        self,
        rows: Rows,
        kind: Rows,
        error: np.ndarray,
        distance: np.ndarray,
        tolerance: np.ndarray,
        live: np.ndarray,
    ) -> np.ndarray:
        """Vectors that may be noise in part, as a fused QKV bias is, if the others agree."""
        moved = kind.optimizer & self._rounded_before(rows, live) | kind.weight & self._rounded
        lone = _medians(distance, self._group[rows.id], live) <= tolerance
        rate = np.fmax.reduce(np.fmax(rows.lr_a, rows.lr_b))
        steps = int(rows.step[0]) - (self._step or 0)
        # Adam moves no element by much more than the learning rate in a step.
        too_far = kind.weight & (error > 2 * self._own_error[rows.id] + 8 * rate * max(steps, 1))
        return moved & (rows.n_dims < 2) & lone & ~too_far & ~rates_differ(rows)

    def _unlike(self, rows: Rows, kind: Rows) -> np.ndarray:
        """Differences that no tolerance covers."""
        non_finite = (rows.nan_a != rows.nan_b) | (rows.inf_a != rows.inf_b)
        data = kind.input & rows.whole_numbers & ~rows.equal & (self._fixed is None)
        return rows.resized | non_finite | data | rows.odd_replicas

    def _origin(
        self, rows: Rows, over: np.ndarray, live: np.ndarray, distance: np.ndarray
    ) -> int | None:
        """The first row over its tolerance, or an earlier one at which the distance leapt."""
        first = _first(over)
        if first is None or self._fixed is not None:
            return first
        seen = np.where(live, distance, 0)[:first]
        earlier = np.maximum.accumulate(np.append(self._drift, seen))[:-1]
        least = max(distance[first] / 50, 16 * self._roundoff)
        own = self._own_drift[rows.id[:first]]
        kind = self._is["activation"] | self._is["backward"]
        leapt = (seen > least) & (seen > GROWTH * np.maximum(earlier, own)) & kind[rows.id[:first]]
        return first if (leap := _first(leapt)) is None else leap

    def _remember(
        self,
        rows: Rows,
        kind: Rows,
        distance: np.ndarray,
        error: np.ndarray,
        live: np.ndarray,
        unequal: np.ndarray,
    ) -> None:
        """Take a step in which the runs agree as the measure of their rounding."""
        ids = rows.id[live]
        self._own_drift[ids] = np.maximum(self._own_drift[ids], distance[live])
        self._own_error[ids] = error[live]
        gradients = live & kind.gradient
        witnesses = distance[gradients if gradients.any() else live & kind.activation]
        if witnesses.size:
            self._drift = max(self._drift, float(np.quantile(witnesses, 0.9)))
        self._rounded |= bool((unequal & ~kind.logged).any() or not gradients.any())
        self._same_rates &= not (rates_differ(rows) & rows.complete).any()
