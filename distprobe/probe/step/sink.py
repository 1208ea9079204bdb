"""Where the parts of a probe put their rows."""

from collections.abc import Sequence
from pathlib import Path

from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.recorder import Held
from distprobe.probe.output.rows import ItemLike
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock


class RowSink:
    """Files rows under the current step, with the copies that their probe asks for."""

    def __init__(self, output: RankOutput, clock: Clock, catalog: Catalog) -> None:
        self._output, self._recorder = output, output.recorder
        self.device_budget = output.recorder.budget.device
        self._clock, self._catalog = clock, catalog

    @property
    def rank(self) -> int:
        return self._output.record.rank

    @property
    def run_dir(self) -> Path:
        return self._output.folder.root

    def record(
        self, kind: str, items: Sequence[ItemLike], keep: tuple[str, ...] | None = None
    ) -> None:
        if items:
            keep = self._catalog.copies(kind) if keep is None else keep
            self._recorder.record(self._clock.step, kind, items, keep)

    def next_place(self) -> int:
        """The `seq` of an item that is recorded later."""
        return self._recorder.next_place(self._clock.step)

    def hold(self, kind: str, items: Sequence[ItemLike]) -> Held:
        """Measure the items now. They become rows only if they are released."""
        return self._recorder.hold(kind, items, self._catalog.copies(kind))

    def release(self, kind: str, held: Held) -> None:
        self._recorder.release(self._clock.step, kind, held)

    def keep(self, kind: str, items: Sequence[ItemLike]) -> None:
        """Save whole tensors that get no row."""
        self._recorder.keep(self._clock.step, kind, items)

    def flush(self, release: bool = False) -> None:
        """Write soon. With `release`, write what the flight recorder holds back as well."""
        self._output.writer.flush_soon(release)

    def drop(self, count: int, reason: str) -> None:
        self._recorder.drop(count, reason)

    def skip(self, name: str, reason: str) -> bool:
        """Record that `name` could not be checked. Returns whether that is news."""
        record = self._output.record
        if name in record.skipped:
            return False
        # Replaced whole, since the writer's thread may be reading it.
        record.skipped = {**record.skipped, name: reason}
        return True
