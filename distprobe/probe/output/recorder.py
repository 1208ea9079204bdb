"""Reads tensors the moment that a hook sees them, and numbers their rows."""

import gc
import os
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from distprobe.format.attempts import RankRecord
from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.copies import Budget, Copy
from distprobe.probe.output.rows import CELLS, Batch, Item, ItemLike, Rows, Step, take_apart
from distprobe.probe.output.samples import KIND as PULSE
from distprobe.probe.output.samples import Sample
from distprobe.stats import Meter, StatsOptions

# A step that never ends must not hold its rows without limit.
MAX_OPEN_ROWS = 100_000
# A step's rows are offered to the writer when it ends, or once it has this many.
MAX_UNSEALED_ROWS = 10_000
# The tensors of the pulse that may wait for the writer.
MAX_SAMPLED = 500_000
Keep = tuple[str, ...]

# The last is this process's id. Asking the system in every hook is slow in a sandboxed container.
_PIDS = [os.getpid()]
os.register_at_fork(after_in_child=lambda: _PIDS.append(os.getpid()))


@dataclass(slots=True)
class Held:
    """Rows that were measured, but count only if nothing later replaces them."""

    cells: list[Any]
    meter: Meter


def quietly() -> AbstractContextManager[Any]:
    """Compute on the job's tensors without autograd or checkpointing taking note."""
    return torch_private.Quiet()


@contextmanager
def without_collection() -> Iterator[None]:
    """Let thousands of short-lived items die before the garbage collector ages them."""
    # If it is off, another of our threads may be about to turn it on again.
    if enabled := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _arrives(measured: Batch | Sample, deadline: float) -> bool:
    while not (ready := measured.ready()) and time.monotonic() < deadline:
        time.sleep(0.005)
    return ready


class Recorder:
    """Collects rows until the writer takes them. Hooks call it from any thread.

    Tensors are measured outside the lock: on a stuck device, a kernel's launch may never return.
    """

    def __init__(
        self, options: StatsOptions, record: RankRecord, errors: ErrorReporter, budget: Budget
    ) -> None:
        self.budget = budget
        self._options = options
        self._record = record
        self._errors = errors
        self._pid = _PIDS[-1]
        self._lock = threading.RLock()
        self._meter = Meter(options)
        self._rows, self._unlisted = Rows(), Rows()
        self._batches: list[Batch] = []
        self._unlisted_step = Step(-1)
        self._n_rows = 0
        self._samples: deque[Sample] = deque()
        # How many tensors the waiting samples have.
        self.n_sampled = 0
        # The kinds that have had a row.
        self.kinds: set[str] = set()

    @property
    def forked(self) -> bool:
        """Whether this is a child, such as a DataLoader worker, that inherited the hooks."""
        return _PIDS[-1] != self._pid

    def record(self, step: Step, kind: str, items: Sequence[ItemLike], keep: Keep = ()) -> None:
        """Give each item a row, and take the copies of it that `keep` names."""
        if not self.forked and items and self._has_room(len(items)):
            self._enter(step, kind, self.hold(kind, items, keep))

    def _has_room(self, count: int) -> bool:
        if self._n_rows >= MAX_OPEN_ROWS:
            self.drop(count, "they come faster than they can be written")
        return self._n_rows < MAX_OPEN_ROWS

    def keep(self, step: Step, kind: str, items: Sequence[ItemLike]) -> None:
        """Save whole tensors that get no row."""
        if self.forked:
            return
        with quietly():
            cells, _ = take_apart(items, partial(self._copies, ("tensors",)))
        # A step of their own, so that they take no row's place in `seq`.
        if self._unlisted_step.number != step.number:
            self._unlisted_step = Step(step.number)
        with self._lock:
            self._unlisted.add(self._unlisted_step, kind, 0.0, cells)

    def hold(self, kind: str, items: Sequence[ItemLike], keep: Keep = ()) -> Held:
        meter = Meter(self._options)
        return Held(self._measure(meter, kind, items, keep), meter)

    def release(self, step: Step, kind: str, held: Held) -> None:
        if not self.forked and self._has_room(len(held.cells) // len(CELLS)):
            self._enter(step, kind, held)

    def next_place(self, step: Step) -> int:
        """Keep a place in the step's order for an item that will be read later."""
        with self._lock:
            return step.places(1)[0]

    def add_sample(self, sample: Sample) -> None:
        """Keep places in the step's order for the sample's rows and for the pulse's own."""
        if self.n_sampled >= MAX_SAMPLED:
            self.drop(1, "they come faster than they can be written")
            return
        with self._lock:
            sample.places = sample.step.places(len(sample) + 1)
            self._samples.append(sample)
            self.n_sampled += len(sample)
            self.kinds.add(PULSE)

    def take_samples(self, patience: float) -> Iterator[Sample]:
        """Hand over, in order, the samples that reach the host within `patience` seconds."""
        deadline = time.monotonic() + patience
        for _ in range(len(self._samples)):
            if not _arrives(self._samples[0], deadline):
                return
            with self._lock:
                self.n_sampled -= len(sample := self._samples.popleft())
            yield sample

    def seal(self) -> None:
        """Offer what has been measured to the writer."""
        with self._lock:
            if self._rows or self._unlisted:
                self._batches.append(Batch(self._rows, self._meter.take(), self._unlisted))
                self._rows, self._unlisted = Rows(), Rows()

    def take(self, seal: bool, patience: float, least: int = 0) -> list[Batch]:
        """Hand over the batches that reach the host within `patience` seconds.

        With `seal`, every row that is on the host by then is included: those of the running step,
        and those that a stuck or failed device computed before it stopped. Fewer than `least` rows
        are kept back, unless one is urgent. Only one thread may call this.
        """
        if seal or self._n_rows >= MAX_OPEN_ROWS // 2:
            self.seal()
        deadline, offered = time.monotonic() + patience, list(self._batches)
        batches = list(takewhile(lambda batch: _arrives(batch, deadline), offered))
        left = offered[len(batches) :]
        if seal:
            halves = [batch.split() for batch in left]
            batches += [arrived for arrived, _ in halves if arrived]
            left = [awaited for _, awaited in halves if awaited]
        if self._n_rows < min(least, MAX_OPEN_ROWS // 2):
            if not any(batch.urgent for batch in batches):
                return []
        with self._lock:
            self._batches[: len(offered)] = left
            self._n_rows -= sum(len(batch.rows) for batch in batches)
            return batches

    def take_over(self, other: "Recorder") -> None:
        """Add the rows of a recorder that has stopped."""
        other.seal()
        with self._lock:
            self._batches += other._batches
            self._n_rows += other._n_rows
            self._samples += other._samples
            self.n_sampled += other.n_sampled

    @property
    def n_rows(self) -> int:
        return self._n_rows

    def drop(self, count: int, reason: str | None) -> None:
        """Count lost rows, and warn of the reason unless that has been done."""
        with self._lock:
            self._record.rows_dropped += count
        if reason is not None:
            self._errors.warn("dropped", f"rows are being dropped: {reason}")

    def _enter(self, step: Step, kind: str, held: Held) -> None:
        if not held.cells:
            return
        with self._lock:
            self._meter.absorb(held.meter)
            self._rows.add(step, kind, time.time(), held.cells)
            self._n_rows += len(held.cells) // len(CELLS)
            self.kinds.add(kind)
            if len(self._rows) >= MAX_UNSEALED_ROWS:
                self.seal()

    def _copies(self, keep: Keep, item: Item) -> tuple[Copy, ...]:
        if item.tensor is None:
            return ()
        # The MD5s of shards cannot be merged.
        wanted = (key for key in keep if key != "md5" or (item.layout.n_shards or 1) == 1)
        return tuple(
            filter(None, [self.budget.copy(key, item.tensor, item.scale) for key in wanted])
        )

    def _measure(self, meter: Meter, kind: str, items: Sequence[ItemLike], keep: Keep) -> list[Any]:
        try:
            with quietly():
                cells, pieces = take_apart(items, partial(self._copies, keep) if keep else None)
                meter.add(pieces)
        except Exception as error:
            if len(items) > 1:
                # One odd tensor must not cost the others their rows.
                return [cell for item in items for cell in self._measure(meter, kind, [item], keep)]
            self._record.rows_dropped += 1
            self._errors.report(f"read every {kind}", error, f" ({items[0][0]} is the first)")
            return []
        return cells
