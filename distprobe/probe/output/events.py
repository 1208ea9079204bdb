"""Turns the pulse's samples into its rows, and writes the recent tensors' rows around an event.

It runs on the writer's thread. Each rank decides for itself, from what it has measured.
"""

from collections import defaultdict, deque
from collections.abc import Iterator

import numpy as np

from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.rows import Batch, Rows
from distprobe.probe.output.samples import OPTIONS, RETURNED, Sample, rms_of
from distprobe.stats import Readings, accumulator

# The steps that are written before an event, as many as the `spike` rule looks at, and after it.
BEFORE, AFTER = 20, 2
MAX_HELD_ROWS = 100_000
# A spike is this many times the highest of the steps before, or for an extreme, `LONE_SPIKE` times.
# These are the thresholds of the `spike` rule, so that it has rows wherever it would find one.
SPIKE, LONE_SPIKE = 3.0, 30.0
_MIN_HISTORY = 3
# Spikes may write this many events at once, and one more for every so many steps.
BURST, STEPS_PER_EVENT = 10, 1000
# A loss scaler that overflows on so many steps in a row is not just looking for its scale.
OVERFLOWS = 8


class Events:
    def __init__(self, errors: ErrorReporter) -> None:
        self._errors = errors
        self._rows = Rows()
        self._pooled: list[np.ndarray] = []
        self._held: deque[Sample] = deque()
        self._n_held = 0
        self._open_until = -1
        # For each series, its latest values, and whether it was last seen with a NaN or Inf.
        self._history: dict[tuple[str, ...], deque[float]] = defaultdict(
            lambda: deque(maxlen=BEFORE)
        )
        self._non_finite: dict[tuple[str, ...], bool] = {}
        self._n_overflows = 0
        self._allowance, self._last_event = float(BURST), 0

    @property
    def n_rows(self) -> int:
        return len(self._rows)

    def admit(self, sample: Sample) -> tuple[list[Batch], bool]:
        """Returns the tensors' rows that are to be written, and whether this sample is an event."""
        number, accumulators = sample.step.number, sample.readings.accumulators()
        self._pooled.append(pooled := sample.pool(accumulators, self._rows))
        if sample.kind == RETURNED:
            return [], False
        with np.errstate(all="ignore"):
            if sample.kind == "activation":
                broke, spiked = self._judge_outputs(sample, accumulators)
            else:
                broke, spiked = self._judge_gradients(sample, pooled)
        event = broke or (spiked and number > self._open_until and self._may_write(number))
        if event:
            self._open_until = number + AFTER
        if not sample.has_rows:
            # The job's thread made a small array for each tensor, between its own large blocks.
            # Kept for many steps, those would stop malloc from reusing the blocks.
            sample.readings = Readings(list(accumulators), OPTIONS)
            self._held.append(sample)
            self._n_held += len(sample)
        while self._held and (
            self._held[0].step.number < number - BEFORE or self._n_held > MAX_HELD_ROWS
        ):
            self._n_held -= len(self._held.popleft())
        return self.release() if number <= self._open_until else [], event

    def release(self) -> list[Batch]:
        """Give up the rows of every tensor that is held."""
        held, self._held, self._n_held = self._held, deque(), 0
        return [sample.batch() for sample in held]

    def take_pulse(self) -> list[Batch]:
        """The pulse's own rows since the last call."""
        rows, self._rows = self._rows, Rows()
        pooled, self._pooled = self._pooled, []
        return [Batch(rows, Readings(list(pooled), OPTIONS), Rows())] if pooled else []

    def _may_write(self, number: int) -> bool:
        earned = (number - self._last_event) / STEPS_PER_EVENT
        self._allowance, self._last_event = min(self._allowance + earned, BURST), number
        if self._allowance < 1:
            self._errors.note(
                "events",
                f"spikes come so often that only one in {STEPS_PER_EVENT:,} steps gets its "
                "tensors' rows; the pulse has them all, and a NaN or Inf is always written",
            )
            return False
        self._allowance -= 1
        return True

    def _judge_gradients(self, sample: Sample, pooled: np.ndarray) -> tuple[bool, bool]:
        # One tensor's gradient is too noisy to judge, and a large jump in it moves the whole.
        key, bad = ("gradients", sample.tensors.each[0].name), bool(_counts(pooled).any())
        if sample.step.loss_scale is not None:
            self._n_overflows = self._n_overflows + 1 if bad else 0
            broke = self._n_overflows == OVERFLOWS
        else:
            broke, self._non_finite[key] = bad and not self._non_finite.get(key), bad
        return broke, not bad and self._jumps(key, float(rms_of(pooled)), SPIKE)

    def _judge_outputs(self, sample: Sample, accumulators: np.ndarray) -> tuple[bool, bool]:
        broke = False
        peaks: dict[tuple[str, ...], list[float]] = {}
        for key, n_nan, n_inf, sizes in _outputs(sample, accumulators):
            was, self._non_finite[key] = self._non_finite.get(key), bool(n_nan or n_inf)
            # An output that has held -inf from the start is a mask.
            broke |= bool((n_nan and not was) or (n_inf and was is False))
            peaks[key] = list(map(max, peaks[key], sizes)) if key in peaks else sizes
        spiked = False
        for key, (rms, extreme, smallness) in peaks.items():
            spiked |= self._jumps(key, rms, SPIKE)
            spiked |= self._jumps((*key, "extreme"), extreme, LONE_SPIKE)
            spiked |= self._jumps((*key, "fall"), smallness, LONE_SPIKE)
        return broke, spiked

    def _jumps(self, key: tuple[str, ...], value: float, factor: float) -> bool:
        history = self._history[key]
        # Most values fail the first comparison, which spares the search for the highest.
        jumps = len(history) >= _MIN_HISTORY and value > factor * history[-1]
        jumps = jumps and value > factor * max(history)
        history.append(value)
        return jumps


def _counts(accumulators: np.ndarray) -> np.ndarray:
    return accumulators[..., accumulator.NAN : accumulator.INF + 1]


def _outputs(
    sample: Sample, accumulators: np.ndarray
) -> Iterator[tuple[tuple[str, ...], float, float, list[float]]]:
    """Each output's name and slot, its NaN and Inf counts, and its rms, abs_max and 1 / rms."""
    rms = rms_of(accumulators)
    extreme = np.maximum(accumulators[:, accumulator.MAX], -accumulators[:, accumulator.MIN])
    sizes = np.stack([rms, extreme.clip(min=0), 1 / rms], 1).tolist()
    counts = _counts(accumulators).tolist()
    for tensor, (n_nan, n_inf), size in zip(sample.tensors.each, counts, sizes, strict=True):
        yield tensor[:2], n_nan, n_inf, size
