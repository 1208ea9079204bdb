"""Sends each tensor to its kernel, and collects the records."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.nn import Parameter

from distprobe.format.errors import InputError
from distprobe.stats import columns, cpu, gpu, pieces, plain, record, result
from distprobe.stats.options import StatsOptions
from distprobe.stats.outbox import Outbox, Receipt
from distprobe.stats.pieces import Piece
from distprobe.stats.result import TensorStats

Entry = np.ndarray | Receipt  # a record, the records of a tensor's parts, or one on its way


class Readings:
    """The records of the pieces that a meter was given, in order."""

    def __init__(self, entries: list[Entry], outboxes: list[Outbox], options: StatsOptions) -> None:
        self._entries, self._outboxes, self._options = entries, outboxes, options

    @staticmethod
    def join(parts: Sequence["Readings"]) -> "Readings":
        """One after the other. They must have been taken with the same options."""
        entries = [entry for part in parts for entry in part._entries]
        outboxes = [outbox for part in parts for outbox in part._outboxes]
        return Readings(entries, outboxes, parts[0]._options)

    def __len__(self) -> int:
        return len(self._entries)

    def ready(self) -> bool:
        """Whether reading them would not wait for a GPU."""
        return all(outbox.ready() for outbox in self._outboxes)

    def any_non_finite(self) -> bool:
        records = (e.read() if isinstance(e, Receipt) else e for e in self._entries)
        parts = (part for each in records for part in ((each,) if each.ndim == 1 else each))
        return any(part[record.NAN] or part[record.INF] for part in parts)

    def columns(self) -> dict[str, pa.Array]:
        """The statistics columns, a row for each piece."""
        return columns.from_records([*map(self._record, self._entries)], self._options)

    def stats(self) -> list[TensorStats]:
        return [result.from_record(self._record(entry), self._options) for entry in self._entries]

    def _record(self, entry: Entry) -> np.ndarray:
        if isinstance(entry, Receipt):
            return entry.read()
        return entry if entry.ndim == 1 else record.merge(entry.copy(), self._options)


class Meter:
    """Measures tensors as they appear. Not thread-safe."""

    def __init__(self, options: StatsOptions) -> None:
        self._options = options
        self._entries: list[Entry] = []
        self._outboxes: dict[torch.device, Outbox] = {}

    def add(self, batch: Sequence[Piece]) -> None:
        """Read the values now, in stream order, with no wait. Adds nothing if it raises."""
        entries: list[Any] = []
        tasks: list[cpu.Task] = []
        others: dict[int, Piece] = {}
        for tensor, region, scale in batch:
            entry = None
            if _in_host_memory(tensor) or _in_host_memory(tensor := pieces.readable(tensor)):
                entry = cpu.start(tensor, region, scale, self._options, tasks)
                tensor = pieces.readable(tensor) if entry is None else tensor
            if entry is None:
                others[len(entries)] = Piece(tensor, region, scale)
            entries.append(entry)
        if others:
            self._add_others(others, entries)
        if tasks:
            cpu.finish(tasks)
        self._entries += entries

    def _add_others(self, others: dict[int, Piece], entries: list[Any]) -> None:
        on_gpu = [at for at, piece in others.items() if _takes_triton(piece.tensor)]
        if on_gpu and others[on_gpu[0]].tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise InputError(
                "a tensor has no values while a CUDA graph is being captured; "
                "select steps or modules that run outside the graph"
            )
        for positions, records in gpu.reduce([others.pop(at) for at in on_gpu], self._options):
            for position, receipt in zip(positions, self._post(records), strict=True):
                entries[on_gpu[position]] = receipt
        for at, piece in others.items():
            (entries[at],) = self._post(plain.reduce(piece, self._options)[None])

    def _post(self, records: Tensor) -> list[Receipt]:
        if records.device not in self._outboxes:
            self._outboxes[records.device] = Outbox(records.device)
        return self._outboxes[records.device].put(records)

    def take(self) -> Readings:
        """All that was added since the last call. Starts the copy from each device."""
        entries, outboxes = self._entries, list(self._outboxes.values())
        self._entries, self._outboxes = [], {}
        for outbox in outboxes:
            outbox.send()
        return Readings(entries, outboxes, self._options)


def _in_host_memory(tensor: Tensor) -> bool:
    return (
        (type(tensor) is Tensor or type(tensor) is Parameter)
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_neg())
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
