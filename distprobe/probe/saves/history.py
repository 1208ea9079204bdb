"""Fingerprints of a model's weights at earlier steps, by which a saved copy can be dated."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.stats import Meter, Piece, Readings, StatsOptions

# How many snapshots of a model are kept, besides the one from before its first update.
MAX_SNAPSHOTS = 32
# After the first `MAX_SNAPSHOTS`, one more is allowed for every so many steps. A job that keeps an
# average may ask for the state dict in each step.
STEPS_PER_SNAPSHOT = 50
_FINGERPRINT_ONLY = StatsOptions(histogram=False, sketch=0)


@dataclass(frozen=True)
class _Snapshot:
    step: int
    names: list[str]
    readings: Readings


class History:
    """One model's snapshots. Only fingerprints are kept, never the weights."""

    def __init__(self) -> None:
        self._snapshots: list[_Snapshot] = []
        self._n_taken = 0

    def has_room(self, n_steps: int) -> bool:
        return self._n_taken <= MAX_SNAPSHOTS + n_steps // STEPS_PER_SNAPSHOT

    def take(self, step: int, items: Sequence[Item]) -> None:
        self._n_taken += 1
        meter = Meter(_FINGERPRINT_ONLY)
        with quietly():
            meter.add([Piece(i.tensor, i.layout.region) for i in items if i.tensor is not None])
        names = [item.name for item in items if item.tensor is not None]
        self._snapshots.append(_Snapshot(step, names, meter.take()))
        del self._snapshots[1:-MAX_SNAPSHOTS]

    def by_name(self) -> dict[str, dict[str, list[int | str]]]:
        """The `earlier_steps` and `earlier_fingerprints` of each tensor's row."""
        columns: dict[str, dict[str, list[int | str]]] = defaultdict(lambda: defaultdict(list))
        for snapshot in list(self._snapshots):
            # One that is still on its way from a GPU is left out, since a save must not wait.
            if snapshot.names and snapshot.readings.ready():
                fingerprints = snapshot.readings.columns()["fingerprint"].to_pylist()
                for name, fingerprint in zip(snapshot.names, fingerprints, strict=True):
                    columns[name]["earlier_steps"].append(snapshot.step)
                    columns[name]["earlier_fingerprints"].append(fingerprint)
        return columns
