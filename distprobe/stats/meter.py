"""Sends each tensor to its kernel, and collects the records."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import Parameter

from distprobe.stats import columns, cpu, pieces, plain, record, result
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece
from distprobe.stats.result import TensorStats

Entry = np.ndarray | Tensor


class Readings:
    """The records of the pieces that a meter was given, in order."""

    def __init__(self, entries: list[Entry], options: StatsOptions) -> None:
        self._entries, self._options = entries, options

    def __len__(self) -> int:
        return len(self._entries)

    def records(self) -> list[np.ndarray]:
        found = (e if isinstance(e, np.ndarray) else e.cpu().numpy() for e in self._entries)
        return [r if r.ndim == 1 else record.merge(r.copy(), self._options) for r in found]

    def columns(self) -> dict[str, pa.Array]:
        """The statistics columns, a row for each piece. Waits for the device."""
        return columns.from_records(self.records(), self._options)


class Meter:
    """Measures tensors as they appear. Not thread-safe."""

    def __init__(self, options: StatsOptions) -> None:
        self._options = options
        self._entries: list[Entry] = []

    def add(self, batch: Sequence[Piece]) -> None:
        """Read the values now, in stream order, with no wait. Adds nothing if it raises."""
        options, entries = self._options, []
        tasks: list[cpu.Task] = []
        for tensor, region, scale in batch:
            entry = None
            if _in_host_memory(tensor) or _in_host_memory(tensor := pieces.readable(tensor)):
                entry = cpu.start(tensor, region, scale, options, tasks)
            if entry is None:
                entry = plain.reduce(Piece(pieces.readable(tensor), region, scale), options)
            entries.append(entry)
        if tasks:
            cpu.finish(tasks)
        self._entries += entries

    def take(self) -> Readings:
        """All that was added since the last call."""
        entries, self._entries = self._entries, []
        return Readings(entries, self._options)


def _in_host_memory(tensor: Tensor) -> bool:
    return (
        (type(tensor) is Tensor or type(tensor) is Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg())
    )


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
