"""How much of a distance rounding explains, step by step. docs/compare.md gives the reasons."""

import math
from typing import NamedTuple

import numpy as np

from distprobe.analysis.compare.measure import Rows

FLOAT32_ROUNDOFF = 2.0**-24
# Rounding in one step may be this many times the drift of the steps before it.
GROWTH = 10.0
# A "kink" is a point at which a tiny change flips an element entirely: zero for a ReLU, or for the
# sign that Adam takes. If two runs are a distance d apart, a share d of the elements flips, which
# makes a distance of sqrt(d). These constants are tolerances, as multiples of sqrt(d). MOVED is for
# any tensor once the weights differ. KINK_AT_FIRST and KINK are for tensors computed from a kink,
# before and after the weights differ. They are large because one flipped element is a large part of
# a small tensor.
MOVED, KINK_AT_FIRST, KINK = 1.0, 4.0, 60.0
# A kink reaches the next forward only through one update.
KINK_IN_FORWARD = 8.0
# Unrelated tensors are 1.41 apart.
WIDEST = 0.9


class Limits(NamedTuple):
    """The tolerances at the first step, and the most that the typical tensor may drift."""

    forward: float
    backward: float
    # For the first activation whose bits differ. The second applies if the same module of an
    # earlier block had equal bits.
    one_module: float
    after_exact_block: float
    ceiling: float


def _limits(roundoff: float) -> Limits:
    """The limits for a dtype with this unit roundoff.

    float32 rounds every term of a long sum. The 16-bit dtypes round once, but coarsely.
    """
    if roundoff <= FLOAT32_ROUNDOFF:
        return Limits(2e-5, 5e-5, 5e-6, 5e-7, 0.25)
    forward = min(8 * roundoff, 0.25)
    return Limits(forward, min(32 * roundoff, 0.45), forward, roundoff / 2, 0.45)


def _representative_rows(rows: Rows, live: np.ndarray) -> np.ndarray:
    """The rows that best show how far apart the runs are: gradients, if there are any."""
    for kind in (rows.is_gradient, rows.is_activation, rows.is_result, rows.is_weight):
        if (found := live & kind & (rows.rms > 0)).any():
            return found
    return live


def _last_layer_agrees(rows: Rows, representative: np.ndarray, within: np.ndarray) -> bool:
    """True if the model's last layer agrees closely.

    An input that rounds to the other side of a ReLU leaves the gradients of later layers alone. A
    real change in forward, or in the optimizer, reaches them too.
    """
    matrices = representative & (rows.n_dims >= 2)
    chosen = np.flatnonzero(matrices if matrices.any() else representative)
    if rows.is_gradient[chosen].any():
        return bool(within[chosen[0]])
    if rows.is_activation[chosen].any():
        return bool(within[chosen[-1]])
    return bool(within[chosen[~rows.equal[chosen]]].any() or rows.equal[chosen].all())


class Drift:
    """How far rounding has moved two runs apart in the steps in which they agreed."""

    def __init__(self, n_tensors: int) -> None:
        self.roundoff = FLOAT32_ROUNDOFF
        # Whether rounding may have made the two sets of weights differ.
        self.rounded = False
        self.level = 0.0
        self.own = np.zeros(n_tensors)
        # The steps in which every bit agreed, or None once one has not.
        self._n_exact: int | None = 0
        self._same_rates = True
        self._step: int | None = None

    @property
    def limits(self) -> Limits:
        return _limits(self.roundoff)

    def begin(self, rows: Rows, counted: np.ndarray, skipped: bool) -> int:
        """Move on to the step of `rows`, and return its distance from the last captured step.

        In a `skipped` step the probes were idle, so it has only what the job logged or saved.
        """
        step = int(rows.step[0])
        self.roundoff = rows.roundoff.max(initial=self.roundoff, where=counted)
        if skipped:
            return step - (-1 if self._step is None else self._step)
        if self._step is None and step > 0:
            # Assume that rounding acted in the steps that were not captured, unless the weights are
            # still equal.
            weights, computed = counted & rows.is_weight, counted & ~rows.is_input
            equal = rows.equal[weights] if weights.any() else rows.equal[computed][:1]
            if 2 * equal.sum() < len(equal):
                self.rounded, self.level, self._n_exact, self._step = True, self.roundoff, None, -1
        stride, self._step = (1 if self._step is None else step - self._step), step
        return stride

    def reached(self, rows: Rows, live: np.ndarray) -> np.ndarray:
        """For each row, whether anything that it was computed from may differ by rounding."""
        inexact = live & ~(rows.equal | rows.is_logged | rows.is_result)
        unseen = not rows.same_split.all() or not (live & rows.is_gradient).any()
        return self.rounded | ~rows.is_weight & ((np.cumsum(inexact) > inexact) | unseen)

    def tolerances(
        self, rows: Rows, distance: np.ndarray, live: np.ndarray, stride: int
    ) -> np.ndarray:
        """The distance that rounding can explain in each row."""
        limits, representative = self.limits, _representative_rows(rows, live)
        drift = np.maximum(self.level, self.own[rows.id])
        root = math.sqrt(max(self.level, self.roundoff) * stride)
        loose = self.reached(rows, live) & ~rows.other_rate & self._same_rates
        smooth = np.maximum.reduce(
            [
                np.where(rows.is_backward | rows.is_result, limits.backward, limits.forward),
                GROWTH * math.sqrt(stride) * drift,
                MOVED * root * (loose & (self.rounded | rows.is_result)),
            ]
        )
        last_layer_agrees = _last_layer_agrees(rows, representative, distance <= smooth)
        # A kink may also lie in a step that was not captured, or in a backward that was not.
        forward_only = (representative & rows.is_activation).any()
        unseen = (self.rounded or self._step is None) and (stride > 1 or forward_only)
        kink = (
            KINK_IN_FORWARD if forward_only else KINK if self.rounded or unseen else KINK_AT_FIRST
        )
        tolerance = np.maximum(
            smooth, kink * root * (loose & (rows.is_backward & last_layer_agrees | unseen))
        )
        if self.rounded and last_layer_agrees:
            # Adam makes a weight with no effect on the loss, such as a bias before BatchNorm, drift
            # at random.
            tolerance[loose & rows.is_activation] = limits.ceiling
        adrift = representative.any() and np.median(distance[representative]) > limits.ceiling
        tolerance = np.minimum(tolerance, np.clip(4 * drift * (not adrift), limits.ceiling, WIDEST))
        if last_layer_agrees or unseen or (representative & rows.is_gradient).any():
            # Adam's first updates are little more than the signs of the gradients.
            level = distance.max(initial=root**2, where=live & rows.is_gradient)
            stepped = np.minimum(np.maximum(smooth, KINK * math.sqrt(level)), 1.0)
            tolerance = np.where(loose & (rows.is_result | rows.is_weight), stepped, tolerance)
        return self._special_cases(rows, live, tolerance)

    def _special_cases(self, rows: Rows, live: np.ndarray, tolerance: np.ndarray) -> np.ndarray:
        tolerance[rows.is_input & rows.whole_numbers] = 0
        # An update is a difference of two weights, so its error is the rounding error of a weight,
        # whose size is taken to be 1.
        coarse = rows.is_update & ~rows.other_rate & (rows.rms > 0)
        least = np.minimum(2 * FLOAT32_ROUNDOFF / rows.rms[coarse], WIDEST)
        tolerance[coarse] = np.maximum(tolerance[coarse], least)
        for first in np.flatnonzero(live & ~rows.equal & (not self.rounded))[:1]:
            if rows.role[first] and rows.same_setup[first]:
                # Another kernel or device would also have changed this module in earlier blocks.
                earlier_was_exact = (live & (rows.role == rows.role[first]))[:first].any()
                tolerance[first] = (
                    self.limits.after_exact_block if earlier_was_exact else self.limits.one_module
                )
        return tolerance

    def remember(
        self, rows: Rows, distance: np.ndarray, live: np.ndarray, counted: np.ndarray, skipped: bool
    ) -> None:
        """Keep the distances of a step that agreed, as the drift that later steps build on."""
        self._same_rates &= not rows.other_rate.any()
        if not self._same_rates:
            return
        self.own[rows.id[live]] = np.maximum(self.own[rows.id[live]], distance[live])
        if skipped:
            return
        if (representative := _representative_rows(rows, live)).any():
            self.level = max(self.level, float(np.quantile(distance[representative], 0.9)))
        if self._n_exact is None or (counted & ~rows.equal & ~rows.is_logged).any():
            self.rounded, self._n_exact = True, None
        else:
            # Gradients that were not captured may differ. A few updates would bring that out.
            self._n_exact += 1
            self.rounded = self._n_exact < 3 and not (counted & rows.is_gradient).any()
