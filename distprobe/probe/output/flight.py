"""The flight recorder: keeps recent steps in memory, and writes those around a NaN, Inf or spike.

It runs on the writer's thread, on rows that have reached the host, so the job never waits for it.
"""

from collections import deque
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from distprobe.format.selection import ALWAYS_ON
from distprobe.probe.output.rows import Finished
from distprobe.probe.settings import FlightOptions

# The rows that are held, whatever the number of steps: about 150 MB.
MAX_HELD_ROWS = 250_000
# How many earlier values a tensor needs before one can be called a spike.
_MIN_HISTORY = 3
_HISTORY = 16
_ALWAYS_WRITTEN = pa.array(ALWAYS_ON)
_JUDGED = ("kind", "name", "slot", "rms", "n_nan", "n_inf", "loss_scale")


class FlightRecorder:
    def __init__(self, options: FlightOptions) -> None:
        self._options = options
        self._held: deque[Finished] = deque()
        self._history: dict[tuple[str, str, str], deque[float]] = {}
        self._non_finite: dict[tuple[str, str, str], bool] = {}
        self._open_until = -1

    def admit(self, rows: Finished) -> tuple[list[Finished], bool]:
        """Take one step's rows. Returns the rows to write, and whether these triggered a write."""
        broke = self._breaks(rows.table)
        if broke:
            self._open_until = rows.step + self._options.after
        always = pc.is_in(rows.table["kind"], _ALWAYS_WRITTEN)
        self._held.append(replace(rows, table=rows.table.filter(pc.invert(always))))
        size = sum(len(held.table) for held in self._held)
        while self._held[0].step <= rows.step - self._options.steps or (
            size > MAX_HELD_ROWS and len(self._held) > 1
        ):
            size -= len(self._held.popleft().table)
        passed = [Finished(rows.step, rows.table.filter(always), [])]
        return passed + (self.release() if rows.step <= self._open_until else []), broke

    def release(self) -> list[Finished]:
        """Give up every row that is held."""
        held, self._held = list(self._held), deque()
        return held

    def _breaks(self, table: pa.Table) -> bool:
        broke = False
        peaks: dict[tuple[str, str, str], float] = {}
        columns = (table[name].to_pylist() for name in _JUDGED)
        for kind, name, slot, rms, n_nan, n_inf, loss_scale in zip(*columns, strict=True):
            key = (kind, name, slot)
            # An overflow under GradScaler is routine, and so is a mask that always holds -inf.
            if n_nan is None or (loss_scale is not None and "grad" in kind and (n_nan or n_inf)):
                continue
            was = self._non_finite.get(key)
            self._non_finite[key] = bool(n_nan or n_inf)
            broke |= bool((n_nan and not was) or (n_inf and was is False))
            if rms:
                peaks[key] = max(peaks.get(key, 0.0), rms)
        for key, peak in peaks.items():
            history = self._history.setdefault(key, deque(maxlen=_HISTORY))
            broke |= len(history) >= _MIN_HISTORY and peak > self._options.spike * max(history)
            history.append(peak)
        return broke
