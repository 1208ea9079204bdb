"""Finds out whether the job changes tensors in ways that their version counters do not show."""

from collections import deque

from torch import Tensor

from distprobe.probe.output.recorder import quietly
from distprobe.stats import Meter, Readings, StatsOptions


def _fingerprints(readings: Readings) -> list[str]:
    return [stats.fingerprint for stats in readings.stats()]


class Trial:
    """Reads each tensor when it appears and again later, and never waits for the device.

    `options` should be those of the tensors' rows, so that no other kernel has to be compiled.
    """

    def __init__(self, options: StatsOptions) -> None:
        self._first, self._second = Meter(options), Meter(options)
        self._pairs: deque[tuple[Readings, Readings]] = deque()
        self._changed = False

    def read(self, tensor: Tensor) -> None:
        with quietly():
            self._first.add([(tensor, None, None)])

    def read_again(self, tensors: list[Tensor]) -> None:
        """`tensors` are all those that were read since the last call."""
        first = self._first.take()
        with quietly():
            self._second.add([(tensor, None, None) for tensor in tensors])
        self._pairs.append((first, self._second.take()))
        self._compare()

    def unchanged(self) -> bool | None:
        """Whether each tensor had the same bits twice, or None until the device has told."""
        self._compare()
        return None if self._pairs else not self._changed

    def _compare(self) -> None:
        while self._pairs and all(readings.ready() for readings in self._pairs[0]):
            first, second = self._pairs.popleft()
            self._changed |= _fingerprints(first) != _fingerprints(second)
