"""Decides, for each tensor of each step, whether two runs agree on it."""

from dataclasses import dataclass

import numpy as np

from distprobe.analysis.compare.measure import Rows
from distprobe.analysis.compare.names import Pair
from distprobe.analysis.compare.noise import Noise
from distprobe.analysis.compare.result import CLOSE, DIVERGED, IDENTICAL, INCOMPLETE, NOISE, POOLED
from distprobe.analysis.compare.tolerance import GROWTH, Drift
from distprobe.format.selection import ALWAYS_ON

# Rounding changes a tensor's direction far more than its norm, so a change of norm is multiplied by
# this.
NORM_WEIGHT = 3.0


@dataclass(frozen=True)
class StepVerdict:
    """For each row of a step, its status and the tolerance that it was held to."""

    status: np.ndarray
    tolerance: np.ndarray
    # The first row that diverges, if any, and whether its distance was nearly as large in earlier
    # steps.
    first: int | None
    gradual: bool
    # The first row that is compared and is not equal.
    first_unequal: int | None
    # Logged scalars that differ although the captured tensors agree, and so do not count.
    ignored_scalars: np.ndarray
    # Whether this is the first captured step, and rounding had made the runs differ before it.
    late: bool


def _first(flags: np.ndarray) -> int | None:
    return int(flags.argmax()) if flags.any() else None


class Judge:
    """Judges two runs step by step, in order, since a tolerance depends on the earlier steps."""

    def __init__(self, pairs: list[Pair], tolerance: float | None) -> None:
        self._fixed = tolerance
        self._noise = Noise(pairs)
        self._drift = Drift(len(pairs))
        self._last_error = np.zeros(len(pairs))
        self._is_probe = np.array([pair.a.kind not in ALWAYS_ON for pair in pairs])
        # For each logged scalar: 1 if the runs agreed on its first value, -1 if they did not, and 0
        # until it is seen.
        self._trust = np.full(len(pairs), 0 if self._is_probe.any() else 1)

    def judge(self, rows: Rows) -> StepVerdict:
        drift = self._drift
        status = self._initial_status(rows)
        counted = status == CLOSE
        skipped = bool(self._is_probe.any() and not self._is_probe[rows.id].any())
        was_rounded, stride = drift.rounded, drift.begin(rows, counted, skipped)
        late = drift.rounded and not was_rounded and self._fixed is None
        weight = self._noise.weigh(rows, counted, drift.limits.backward)
        noise = counted & self._noise.cancels(rows) & (drift.rounded | ~rows.is_weight)
        live = counted & ~noise
        if self._fixed is None:
            stretch = NORM_WEIGHT * np.minimum(rows.gap, rows.distance) * (rows.numel >= 64)
            distance = weight * np.maximum(rows.distance, stretch)
            tolerance = drift.tolerances(rows, distance, live, stride)
        else:
            distance, tolerance = rows.distance, np.full(len(status), self._fixed)
        over = live & (distance > tolerance)
        noise |= over & self._amplified(rows, distance, tolerance, live, stride)
        over = over & ~noise | counted & self._never_rounding(rows)
        timings = self._possible_timings(rows, live, over)
        first = self._origin(rows, over & ~timings, live & ~noise, distance)
        ignored_scalars = over & timings & (first is None)
        status[noise] = NOISE
        status[counted & rows.equal] = IDENTICAL
        status[over] = DIVERGED
        status[ignored_scalars] = NOISE
        gradual = False
        if first is None:
            drift.remember(rows, distance, live & ~ignored_scalars, counted, skipped)
            self._last_error[rows.id[live]] = (rows.distance * rows.rms)[live]
        else:
            status[first] = DIVERGED
            gradual = 4 * drift.own[rows.id[first]] > distance[first] > tolerance[first]
        shown = np.where(status >= IDENTICAL, tolerance, np.nan)
        unequal = (status > POOLED) & ~rows.equal
        return StepVerdict(status, shown, first, gradual, _first(unequal), ignored_scalars, late)

    def _initial_status(self, rows: Rows) -> np.ndarray:
        """Each row's first status: CLOSE if it can be compared, and otherwise why it cannot."""
        # An expert's share of the tokens moves with rounding, and tensor parallelism cuts an
        # activation in more than one way. So another shape need not be a difference.
        same_cut = rows.is_activation & rows.whole_per_rank & (not self._drift.rounded)
        has_own_shape = rows.is_input | same_cut | ~rows.per_batch | rows.is_gradient
        alike = rows.same_split & (rows.same_shape | has_own_shape)
        if (rows.complete & ~rows.same_split & (rows.is_input | rows.is_activation)).any():
            alike &= ~rows.is_logged | (rows.n_dims > 0)
        status = np.where(rows.complete, np.where(alike, CLOSE, POOLED), INCOMPLETE)
        scaled = rows.is_backward & rows.scaled
        if (rows.nan_a + rows.inf_a)[scaled].any() and (rows.nan_b + rows.inf_b)[scaled].any():
            # Both scalers skip this step. Which elements overflowed is a matter of rounding.
            status[scaled & (status == CLOSE) & ~rows.equal] = NOISE
        return status

    def _amplified(
        self, rows: Rows, distance: np.ndarray, tolerance: np.ndarray, live: np.ndarray, stride: int
    ) -> np.ndarray:
        """The 1-D tensors of which a part may be rounding noise that Adam has amplified.

        The key's third of a fused QKV bias is such a part.
        """
        moved = (rows.is_result | rows.is_weight) & self._drift.reached(rows, live)
        alone = self._noise.medians(rows, distance, live) <= tolerance
        # Adam moves no element by much more than the learning rate in a step.
        reach = 2 * self._last_error[rows.id] + 8 * stride * np.fmax.reduce(rows.lr_a)
        too_far = rows.is_weight & (rows.distance * rows.rms > reach)
        return moved & (rows.n_dims < 2) & alone & ~too_far & ~rows.other_rate

    def _possible_timings(self, rows: Rows, live: np.ndarray, over: np.ndarray) -> np.ndarray:
        """The logged scalars that must not decide the verdict, as they may be timings.

        One does decide in a step without gradients, if the runs have agreed on it until then.
        """
        scalars, trust = live & rows.is_logged & (rows.n_dims == 0), self._trust[rows.id]
        self._trust[rows.id] = np.where(scalars & (trust == 0), np.where(over, -1, 1), trust)
        return scalars & ((trust < 1) | (live & rows.is_gradient).any())

    def _never_rounding(self, rows: Rows) -> np.ndarray:
        """The differences that no tolerance excuses, such as another shape or a NaN on one side."""
        non_finite = (rows.nan_a != rows.nan_b) | (rows.inf_a != rows.inf_b)
        data = rows.is_input & rows.whole_numbers & ~rows.equal & (self._fixed is None)
        return rows.resized | non_finite | data | rows.odd_replicas

    def _origin(
        self, rows: Rows, over: np.ndarray, live: np.ndarray, distance: np.ndarray
    ) -> int | None:
        """The first row over its tolerance, or an earlier one at which the distance leapt."""
        first, drift = _first(over), self._drift
        if first is None or self._fixed is not None:
            return first
        seen = np.where(live & ~rows.is_logged, distance, 0)
        earlier = np.maximum.accumulate(np.append(drift.level, seen))[:-1]
        leapt = seen > GROWTH * np.maximum(earlier, drift.own[rows.id])
        leapt &= seen > max(distance[first] / 50, 16 * drift.roundoff)
        # Backward leaps at every kink, unless all that came before was exact.
        leapt &= rows.is_activation | rows.is_backward & (earlier == 0)
        return first if (leap := _first(leapt[:first])) is None else leap
