"""Sends each tensor to its kernel, and collects the records."""

from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from distprobe.format.errors import InputError
from distprobe.stats import columns, pieces, plain, result
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece
from distprobe.stats.result import TensorStats


class Readings:
    """The records of the pieces that a meter was given, in order."""

    def __init__(self, records: list[Tensor], options: StatsOptions) -> None:
        self._records, self._options = records, options

    def __len__(self) -> int:
        return len(self._records)

    def records(self) -> list[np.ndarray]:
        return [record.cpu().numpy() for record in self._records]

    def columns(self) -> dict[str, pa.Array]:
        """The statistics columns, a row for each piece. Waits for the device."""
        return columns.from_records(self.records(), self._options)


class Meter:
    """Measures tensors as they appear. Not thread-safe."""

    def __init__(self, options: StatsOptions) -> None:
        self._options = options
        self._records: list[Tensor] = []

    def add(self, batch: Sequence[Piece]) -> None:
        """Read the values now, in stream order, with no wait. Adds nothing if it raises."""
        self._records += [
            plain.reduce(piece._replace(tensor=pieces.readable(piece.tensor)), self._options)
            for piece in batch
        ]

    def take(self) -> Readings:
        """All that was added since the last call."""
        records, self._records = self._records, []
        return Readings(records, self._options)


def measure(piece: Piece, options: StatsOptions) -> TensorStats:
    """The statistics of one piece. Thread-safe."""
    meter = Meter(options)
    meter.add([piece])
    return result.from_record(meter.take().records()[0], options)


def tensor_stats(
    tensor: Tensor,
    *,
    histogram: bool = True,
    sketch: int = 64,
    bounds: Iterable[float] | None = None,
) -> TensorStats:
    """The statistics columns of one tensor, as attributes."""
    return measure(Piece(tensor), StatsOptions(histogram, sketch, bounds))
