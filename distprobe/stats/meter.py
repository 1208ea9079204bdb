"""Sends each tensor to the kernel for its device, and collects the accumulators."""

import itertools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import Parameter

from distprobe.format.errors import InputError
from distprobe.stats import accumulator, columns, fallback, pieces, result
from distprobe.stats.cpu import run as cpu
from distprobe.stats.gpu import run as gpu
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece
from distprobe.stats.result import TensorStats
from distprobe.stats.transfer import PendingAccumulator, accumulators_to_host

# A tensor's accumulator, a row of them for each of its parts, or one that is still on a device.
Entry = np.ndarray | PendingAccumulator


class Readings:
    """The statistics of the tensors that a `Meter` was given, in the order they were added."""

    def __init__(self, entries: list[Entry], options: StatsOptions) -> None:
        self._entries, self._options = entries, options

    @staticmethod
    def join(parts: Sequence["Readings"]) -> "Readings":
        """The readings of `parts`, concatenated. All must have the same options."""
        return Readings([entry for part in parts for entry in part._entries], parts[0]._options)

    def __len__(self) -> int:
        return len(self._entries)

    def ready(self) -> bool:
        """True if all have reached the host, so that reading would not wait. No CUDA call."""
        return all(e.copy.ready() for e in self._entries if isinstance(e, PendingAccumulator))

    def arrived(self) -> list[bool]:
        """For each reading, whether it has reached the host."""
        return [not isinstance(e, PendingAccumulator) or e.copy.ready() for e in self._entries]

    def select(self, chosen: Iterable[bool]) -> "Readings":
        return Readings(list(itertools.compress(self._entries, chosen)), self._options)

    def any_non_finite(self) -> bool:
        accumulators = [e.read() if isinstance(e, PendingAccumulator) else e for e in self._entries]
        # Kept, so that `columns` does not read them from the device's copy again.
        self._entries = list(accumulators)
        parts = (part for each in accumulators for part in ((each,) if each.ndim == 1 else each))
        return any(part[accumulator.NAN] or part[accumulator.INF] for part in parts)

    def columns(self) -> dict[str, pa.Array]:
        """The statistics columns, a row for each piece."""
        return columns.from_accumulators([*map(self._accumulator, self._entries)], self._options)

    def accumulators(self) -> np.ndarray:
        """The accumulators as the rows of one array. The options must have no histogram."""
        return np.array([*map(self._accumulator, self._entries)])

    def stats(self) -> list[TensorStats]:
        return [
            result.from_accumulator(self._accumulator(entry), self._options)
            for entry in self._entries
        ]

    def _accumulator(self, entry: Entry) -> np.ndarray:
        if isinstance(entry, PendingAccumulator):
            return entry.read()
        return entry if entry.ndim == 1 else accumulator.merge(entry.copy(), self._options)


class Meter:
    """Measures tensors as they appear. Not thread-safe."""

    def __init__(self, options: StatsOptions) -> None:
        self._options = options
        self._entries: list[Entry] = []

    def add(self, batch: Sequence[Piece]) -> None:
        """Reduce the tensors now, so that the caller may overwrite or free them afterwards.

        On a GPU this queues kernels and a copy of their results on the current stream, and does
        not synchronise. If it raises, nothing of the batch is added.
        """
        entries: list[Any] = []
        tasks: list[cpu.Task] = []
        on_gpu: dict[int, Piece] = {}
        for piece in batch:
            if not _is_ordinary(piece.tensor):
                piece = piece._replace(tensor=pieces.readable(piece.tensor))
            tensor = piece.tensor
            entry: Entry | None = None
            if _takes_triton(tensor):
                on_gpu[len(entries)] = piece
            elif tensor.is_cpu and not (tensor.is_sparse or tensor.is_neg()):
                entry = cpu.start(*piece, self._options, tasks)
            if entry is None and len(entries) not in on_gpu:
                (entry,) = accumulators_to_host(fallback.reduce(piece, self._options))
            entries.append(entry)
        if on_gpu:
            self._add_from_gpu(list(on_gpu), list(on_gpu.values()), entries)
        if tasks:
            cpu.finish(tasks)
        self._entries += entries

    def _add_from_gpu(self, places: list[int], batch: list[Piece], entries: list[Any]) -> None:
        if batch[0].tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InputError(
                "a tensor has no values while a CUDA graph is being captured; "
                "select steps or modules that run outside the graph"
            )
        for positions, accumulators in gpu.reduce(batch, self._options):
            for position, entry in zip(positions, accumulators_to_host(accumulators), strict=True):
                entries[places[position]] = entry

    def absorb(self, other: "Meter") -> None:
        """Add what another meter with the same options has measured."""
        self._entries += other._entries

    def take(self) -> Readings:
        """Hand over all that was added since the last call."""
        entries, self._entries = self._entries, []
        return Readings(entries, self._options)


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether a kernel can read it as it is. `pieces.readable` takes longer to find that out."""
    return (
        (type(tensor) is Tensor or type(tensor) is Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def _takes_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def measure(piece: Piece, options: StatsOptions) -> TensorStats:
    """The statistics of one piece. Thread-safe."""
    meter = Meter(options)
    meter.add([piece])
    return meter.take().stats()[0]


def tensor_stats(
    tensor: Tensor,
    *,
    histogram: bool = True,
    sketch: int = 64,
    bounds: Iterable[float] | None = None,
) -> TensorStats:
    """The statistics columns of one tensor, as attributes.

    `sketch` is the sketch's length, or 0 for none. `bounds` are the edges of intervals to count
    values in. A DTensor must be replicated: for a sharded one, pass `tensor.full_tensor()`.
    """
    default = histogram is True and type(sketch) is int and sketch == 64 and bounds is None
    edges: Any = bounds
    options = _DEFAULT if default else StatsOptions(histogram, sketch, edges)
    return measure(Piece(tensor if type(tensor) is Tensor else _whole(tensor)), options)


_DEFAULT = StatsOptions()


def _whole(tensor: Any) -> Tensor:
    distributed = sys.modules.get("torch.distributed.tensor")  # slow to import, and then not needed
    if distributed is None or not isinstance(tensor, distributed.DTensor):
        return tensor
    if not all(placement.is_replicate() for placement in tensor.placements):
        raise InputError(
            f"this DTensor is placed as {list(tensor.placements)}, so this rank holds only a part "
            "of it, and tensor_stats never communicates; pass tensor.full_tensor() on every rank "
            "for the whole, or tensor.to_local() for this rank's part"
        )
    return tensor.to_local()
