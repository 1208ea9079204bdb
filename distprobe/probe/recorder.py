"""Reads tensors the moment that a hook sees them, and numbers their rows."""

import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from distprobe.format.attempts import RankRecord
from distprobe.probe import torch_private
from distprobe.probe.copies import Budget, Copy
from distprobe.probe.faults import Faults
from distprobe.probe.rows import Batch, Entry, Item, Row, Step
from distprobe.stats import Meter, Piece, StatsOptions

# A step that never ends must not hold its rows without limit.
MAX_OPEN_ROWS = 100_000
Keep = tuple[str, ...]


@dataclass(frozen=True)
class Held:
    """Rows that were measured, but count only if nothing later replaces them."""

    rows: list[Row]
    meter: Meter


@contextmanager
def quietly() -> Iterator[None]:
    """Compute on the job's tensors without autograd or checkpointing taking note."""
    with torch_private.unobserved(), torch.no_grad():
        yield


class Recorder:
    """Collects rows until the writer takes them. Hooks call it from any thread."""

    def __init__(
        self, options: StatsOptions, record: RankRecord, faults: Faults, budget: Budget
    ) -> None:
        self.budget = budget
        self._options = options
        self._record = record
        self._faults = faults
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._meter = Meter(options)
        self._entries: list[Entry] = []
        self._unlisted: list[Entry] = []
        self._batches: list[Batch] = []
        self._n_rows = 0
        # The kinds that have had a row.
        self.kinds: set[str] = set()

    @property
    def forked(self) -> bool:
        """Whether this is a child, such as a DataLoader worker, that inherited the hooks."""
        return os.getpid() != self._pid

    def record(self, step: Step, kind: str, items: Sequence[Item], keep: Keep = ()) -> None:
        """Give each item a row, and take the copies of it that `keep` names."""
        if self.forked or not items:
            return
        with self._lock:
            if self._n_rows >= MAX_OPEN_ROWS:
                self.drop(len(items), "they come faster than they can be written")
            else:
                self._enter(step, kind, self._measure(self._meter, kind, items, keep))

    def keep(self, step: Step, kind: str, items: Sequence[Item], call: int = 0) -> None:
        """Save whole tensors that get no row. This waits for the device."""
        if self.forked:
            return
        on_host = [i._replace(tensor=i.tensor.cpu()) for i in items if i.tensor is not None]
        rows = [_row(item, self._copies(item, ("tensors",))) for item in on_host]
        with self._lock:
            self._unlisted.append(Entry(step, kind, time.time(), 0, [call] * len(rows), rows))

    def hold(self, kind: str, items: Sequence[Item], keep: Keep = ()) -> Held:
        meter = Meter(self._options)
        return Held(self._measure(meter, kind, items, keep), meter)

    def release(self, step: Step, kind: str, held: Held) -> None:
        with self._lock:
            self.seal()
            self._meter = held.meter
            self._enter(step, kind, held.rows)
            self.seal()

    def seal(self) -> None:
        """Start the copy of what has been measured to the host."""
        with self._lock:
            if self._entries or self._unlisted:
                entries, unlisted, self._entries, self._unlisted = (
                    self._entries,
                    self._unlisted,
                    [],
                    [],
                )
                self._batches.append(Batch(entries, self._meter.take(), unlisted))

    def take(self, seal: bool, patience: float) -> list[Batch]:
        """The batches that reach the host within `patience` seconds, so a hung device hangs no
        more than its own. With `seal`, the rows of the step under way as well."""
        if seal or self._n_rows >= MAX_OPEN_ROWS // 2:
            self.seal()
        deadline, count = time.monotonic() + patience, 0
        for batch in list(self._batches):
            while not (ready := batch.readings.ready()) and time.monotonic() < deadline:
                time.sleep(0.005)
            if not ready:
                break
            count += 1
        with self._lock:
            batches, self._batches = self._batches[:count], self._batches[count:]
            self._n_rows -= sum(map(len, batches))
            return batches

    @property
    def n_rows(self) -> int:
        return self._n_rows

    def drop(self, count: int, reason: str) -> None:
        with self._lock:
            self._record.rows_dropped += count
        self._faults.warn("dropped", f"rows are being dropped: {reason}")

    def _enter(self, step: Step, kind: str, rows: list[Row]) -> None:
        if not rows:
            return
        calls = []
        for row in rows:
            key = (kind, row.name, row.slot)
            call = step.calls[key] = step.calls.get(key, -1) + 1
            calls.append(call)
        self._entries.append(Entry(step, kind, time.time(), step.next_seq, calls, rows))
        step.next_seq += len(rows)
        self._n_rows += len(rows)
        self.kinds.add(kind)

    def _copies(self, item: Item, keep: Keep) -> tuple[Copy, ...]:
        if item.tensor is None:
            return ()
        # The MD5s of shards cannot be merged.
        wanted = (key for key in keep if key != "md5" or (item.layout.n_shards or 1) == 1)
        return tuple(
            filter(None, [self.budget.copy(key, item.tensor, item.scale) for key in wanted])
        )

    def _measure(self, meter: Meter, kind: str, items: Sequence[Item], keep: Keep) -> list[Row]:
        pieces = [Piece(i.tensor, i.layout.region, i.scale) for i in items if i.tensor is not None]
        try:
            with quietly():
                rows = [_row(item, self._copies(item, keep) if keep else ()) for item in items]
                meter.add(pieces)
        except Exception as error:
            if len(items) > 1:
                # One odd tensor must not cost the others their rows.
                return [row for item in items for row in self._measure(meter, kind, [item], keep)]
            self._record.rows_dropped += 1
            self._faults.report(f"read every {kind}", error, f" ({items[0].name} is the first)")
            return []
        return rows


def _row(item: Item, copies: tuple[Copy, ...]) -> Row:
    name, tensor, layout, slot, module_type, scale, lr, eps, like, extra = item
    like = tensor if like is None else like
    assert like is not None
    shape, measured = tuple(like.shape), tensor is not None
    return Row(
        name, slot, module_type, like.dtype, shape, layout, measured, scale, lr, eps, extra, copies
    )
