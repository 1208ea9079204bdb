"""Collects what the probe finds out, and puts it in the rank's record once it is on the host."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distprobe.format.attempts import RankRecord
from distprobe.stats.transfer import HostCopy, to_host

Fact = dict[str, Any]


def _stored(number: float) -> float | None:
    """JSON has no NaN, and an infinity is kept as a number that no float32 reaches."""
    if math.isnan(number):
        return None
    number = max(-1e300, min(number, 1e300))
    return int(number) if number.is_integer() and abs(number) < 2**53 else float(f"{number:.6g}")


@dataclass(frozen=True)
class _Pending:
    plain: Fact
    # For each device, the copy, and the key and length of each value in it. None is one number.
    copies: list[tuple[HostCopy, list[tuple[str, int | None]]]]

    def read(self) -> Fact:
        fact = dict(self.plain)
        for copy, places in self.copies:
            numbers = map(_stored, copy.read().tolist())
            for key, length in places:
                fact[key] = [next(numbers) for _ in range(length)] if length else next(numbers)
        return fact


class Facts:
    """A fact is a JSON object with the keys `fact` and `step`. Nothing here waits for a device."""

    def __init__(self, record: RankRecord) -> None:
        self._record = record
        self._pending: list[_Pending] = []
        self._arrived: list[Fact] = []

    def add(self, fact: str, step: int, values: Mapping[str, Any]) -> None:
        """Tensors among `values` become numbers, or lists of numbers if they have a dimension."""
        plain: Fact = {"fact": fact, "step": step}
        tensors: dict[torch.device, dict[str, Tensor]] = defaultdict(dict)
        for key, value in values.items():
            (tensors[value.device] if isinstance(value, Tensor) else plain)[key] = value
        copies = [
            (
                to_host(torch.cat([tensor.double().reshape(-1) for tensor in own.values()])),
                [(key, tensor.numel() if tensor.ndim else None) for key, tensor in own.items()],
            )
            for own in tensors.values()
        ]
        self._pending.append(_Pending(plain, copies))

    @property
    def waiting(self) -> bool:
        return bool(self._pending)

    def publish(self, tallies: Iterable[Fact]) -> None:
        """`tallies` are the facts that go on changing, as they now stand."""
        while self._pending and all(copy.ready() for copy, _ in self._pending[0].copies):
            self._arrived.append(self._pending.pop(0).read())
        # Replaced whole, since the writer's thread may be reading it.
        self._record.setup = [*self._arrived, *tallies]
