"""Sends each tensor to the kernel for its device, and collects the accumulators."""

import sys
from collections.abc import Iterable, Sequence
from itertools import compress
from operator import attrgetter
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
from distprobe.stats.pieces import Piece, PieceLike
from distprobe.stats.result import TensorStats
from distprobe.stats.transfer import PendingAccumulators

# A tensor's accumulator, a row of them for each of its parts, or the launch that it was in.
Entry = np.ndarray | PendingAccumulators


class Readings:
    """The statistics of the tensors that a `Meter` was given, in the order they were added.

    `rows` has each tensor's place in its launch. An object for each tensor would keep the garbage
    collector busy.
    """

    def __init__(
        self, entries: list[Entry], options: StatsOptions, rows: list[int] | None = None
    ) -> None:
        self._entries, self._options = entries, options
        self._rows = [0] * len(entries) if rows is None else rows

    @staticmethod
    def join(parts: Sequence["Readings"]) -> "Readings":
        """The readings of `parts`, concatenated. All must have the same options."""
        entries = [entry for part in parts for entry in part._entries]
        return Readings(entries, parts[0]._options, [row for part in parts for row in part._rows])

    def __len__(self) -> int:
        return len(self._entries)

    def ready(self) -> bool:
        """True if all have reached the host, so that reading would not wait. No CUDA call."""
        launches = {e: None for e in self._entries if isinstance(e, PendingAccumulators)}
        return all(launch.copy.ready() for launch in launches)

    def arrived(self) -> list[bool]:
        """For each reading, whether it has reached the host."""
        return [not isinstance(e, PendingAccumulators) or e.copy.ready() for e in self._entries]

    def select(self, chosen: Iterable[bool]) -> "Readings":
        chosen = list(chosen)
        entries, rows = compress(self._entries, chosen), compress(self._rows, chosen)
        return Readings(list(entries), self._options, list(rows))

    def any_non_finite(self) -> bool:
        accumulators = self._on_host()
        # Kept, so that `columns` does not read them from the device's copy again.
        self._entries = list(accumulators)
        parts = (part for each in accumulators for part in ((each,) if each.ndim == 1 else each))
        return any(part[accumulator.NAN] or part[accumulator.INF] for part in parts)

    def columns(self) -> dict[str, pa.Array]:
        """The statistics columns, a row for each piece."""
        return columns.from_accumulators(self._merged(), self._options)

    def accumulators(self) -> np.ndarray:
        """The accumulators as the rows of one array. The options must have no histogram."""
        return np.array(self._merged())

    def stats(self) -> list[TensorStats]:
        return [result.from_accumulator(each, self._options) for each in self._merged()]

    def _on_host(self) -> list[np.ndarray]:
        pairs = zip(self._entries, self._rows, strict=True)
        return [e.read(row) if isinstance(e, PendingAccumulators) else e for e, row in pairs]

    def _merged(self) -> list[np.ndarray]:
        return [
            each if each.ndim == 1 else accumulator.merge(each.copy(), self._options)
            for each in self._on_host()
        ]


class Meter:
    """Measures tensors as they appear. Not thread-safe."""

    def __init__(self, options: StatsOptions) -> None:
        self._options = options
        self._entries: list[Entry] = []
        self._rows: list[int] = []

    def add(self, batch: Sequence[PieceLike]) -> None:
        """Reduce the tensors now, so that the caller may overwrite or free them afterwards.

        On a GPU this queues kernels and a copy of their results on the current stream, and does
        not synchronise. If it raises, nothing of the batch is added.
        """
        tensors = [piece[0] for piece in batch]
        if not (ordinary := _are_ordinary(tensors)):
            tensors = [t if _are_ordinary([t]) else pieces.readable(t) for t in tensors]
            batch = [(t, *piece[1:]) for t, piece in zip(tensors, batch, strict=True)]
        on_gpu = list(map(_takes_triton, tensors))
        if any(on_gpu):
            _refuse_capture(tensors[on_gpu.index(True)])
        if not ordinary:
            on_gpu = [takes and not t.is_sparse for takes, t in zip(on_gpu, tensors, strict=True)]
        count = len(batch)
        entries: list[Any] = [None] * count
        rows = [0] * count
        if places := list(compress(range(count), on_gpu)):
            for positions, out in gpu.reduce(list(compress(batch, on_gpu)), self._options):
                launch = PendingAccumulators(out)
                for row, at in enumerate(positions):
                    entries[places[at]] = launch
                    rows[places[at]] = row
        if len(places) < count:
            self._fill_in(entries, batch)
        self._entries += entries
        self._rows += rows

    def _fill_in(self, entries: list[Any], batch: Sequence[PieceLike]) -> None:
        """Reduce the pieces that have no entry yet, with the CPU kernel or with plain torch."""
        tasks: list[cpu.Task] = []
        for at, (tensor, region, scale) in enumerate(batch):
            entry = entries[at]
            if entry is None and tensor.is_cpu and not (tensor.is_sparse or tensor.is_neg()):
                entry = cpu.start(tensor, region, scale, self._options, tasks)
            if entry is None:
                piece = Piece(tensor, region, scale)
                entry = PendingAccumulators(fallback.reduce(piece, self._options))
            entries[at] = entry
        if tasks:
            cpu.finish(tasks)

    def absorb(self, other: "Meter") -> None:
        """Add what another meter with the same options has measured."""
        self._entries += other._entries
        self._rows += other._rows

    def take(self) -> Readings:
        """Hand over all that was added since the last call."""
        readings = Readings(self._entries, self._options, self._rows)
        self._entries, self._rows = [], []
        return readings


_CLASSES = frozenset({Tensor, Parameter})
_DENSE = frozenset({(torch.strided, False, False)})
_structure = attrgetter("layout", "is_nested", "is_quantized")


def _are_ordinary(tensors: Sequence[Tensor]) -> bool:
    """Whether a kernel can read them as they are. `pieces.readable` takes longer to find out."""
    return _CLASSES.issuperset(map(type, tensors)) and _DENSE.issuperset(map(_structure, tensors))


def _takes_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _refuse_capture(tensor: Tensor) -> None:
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise InputError(
            "a tensor has no values while a CUDA graph is being captured; "
            "select steps or modules that run outside the graph"
        )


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
