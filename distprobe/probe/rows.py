"""Measured tensors on their way to becoming a table of the shard schema."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distprobe.format.attempts import RankRecord
from distprobe.format.schema import SHARDS
from distprobe.format.tensors import SavedTensor
from distprobe.probe.copies import Copy, md5_of
from distprobe.probe.layouts import Layout
from distprobe.probe.survey import lowest
from distprobe.stats import Readings

_LAYOUT_COLUMNS = (
    *("layout", "shard", "n_shards", "n_replicas"),
    *("first_rank", "dp_rank", "dp_size", "reduce_scale"),
)


@dataclass(eq=False)
class Step:
    """What the rows of one step share. Its precision and scale are learnt as it runs."""

    number: int
    compute_dtype: torch.dtype | None = None
    loss_scale: float | Tensor | None = None
    next_seq: int = 0
    calls: dict[tuple[str, str, str], int] = field(default_factory=dict)


class Item(NamedTuple):
    """A tensor to record. With no tensor, it records that a parameter has no gradient."""

    name: str
    tensor: Tensor | None
    layout: Layout
    slot: str = ""
    module_type: str | None = None
    # The loss scale to divide out.
    scale: float | Tensor | None = None
    lr: float | None = None
    eps: float | None = None
    # For a missing tensor, or one that was widened to be computed, what it stands for.
    like: Tensor | None = None
    # Values of further columns.
    extra: Mapping[str, Any] | None = None


class Row(NamedTuple):
    """What is kept of an `Item` once its tensor has been read."""

    name: str
    slot: str
    module_type: str | None
    dtype: torch.dtype
    shape: Sequence[int]
    layout: Layout
    measured: bool
    scale: float | Tensor | None
    lr: float | None
    eps: float | None
    extra: Mapping[str, Any] | None
    copies: tuple[Copy, ...]


class Entry(NamedTuple):
    """Rows of one kind that were captured together, and so follow each other in `seq`."""

    step: Step
    kind: str
    time: float
    first_seq: int
    calls: list[int]
    rows: list[Row]


@dataclass(frozen=True)
class Batch:
    """Entries, and the readings of their measured rows in the same order."""

    entries: list[Entry]
    readings: Readings
    # Entries that only carry copies, and become no rows.
    unlisted: list[Entry]

    def __len__(self) -> int:
        return sum(len(entry.rows) for entry in self.entries)


@dataclass(frozen=True)
class Finished:
    """Rows that are ready to be written, up to `step`, and the whole tensors that go with them."""

    step: int
    table: pa.Table
    tensors: list[tuple[SavedTensor, Tensor]]

    def by_step(self) -> list["Finished"]:
        return [
            Finished(
                step,
                self.table.filter(pc.equal(self.table["step"], step)),
                [piece for piece in self.tensors if piece[0].step == step],
            )
            for step in sorted({self.step, *pc.unique(self.table["step"]).to_pylist()})
        ]


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _coded(values: Sequence[Any], convert: Any, *columns: str) -> dict[str, pa.Array]:
    """Columns of a few distinct objects, each of which is converted once."""
    distinct = list({id(value): value for value in values}.values())
    codes = {id(value): code for code, value in enumerate(distinct)}
    indices = pa.array([codes[id(value)] for value in values], pa.int32())
    return {
        name: pa.array([convert(value, name) for value in distinct], SHARDS.field(name).type).take(
            indices
        )
        for name in columns
    }


def _saved(entry: Entry, call: int, row: Row, record: RankRecord, directions: bool) -> SavedTensor:
    layout = row.layout
    spans: Any = layout.region and layout.region.spans
    return SavedTensor(
        *(record.attempt, entry.step.number, record.rank, entry.kind, row.name, row.slot, call),
        dtype=str(dtype_name(row.dtype)),
        shape=list(row.shape),
        global_shape=list(layout.global_shape or row.shape),
        **{name: getattr(layout, name) for name in _LAYOUT_COLUMNS if not name.startswith("dp_")},
        spans=spans,
        directions=directions,
    )


def finish(batch: Batch, record: RankRecord) -> Finished:
    """The batch as shard rows. This waits for the device, so it belongs on the writer's thread."""
    table = _table(batch, record) if batch.entries else SHARDS.empty_table()
    entries = [*batch.entries, *batch.unlisted]
    tensors = [
        (_saved(entry, call, row, record, copy.purpose == "directions"), copy.tensor)
        for entry in entries
        for call, row in zip(entry.calls, entry.rows, strict=True)
        for copy in row.copies
        if copy.purpose != "md5"
    ]
    return Finished(max(entry.step.number for entry in entries), table, tensors)


def _table(batch: Batch, record: RankRecord) -> pa.Table:
    statistics = batch.readings.columns()
    entries = batch.entries
    rows = [row for entry in entries for row in entry.rows]
    steps = [entry.step for entry in entries for _ in entry.rows]
    names, slots, types, dtypes, shapes, layouts, measured, scales, lrs, epss, extras, copies = zip(
        *rows, strict=True
    )
    if not all(measured):
        present = np.array(measured)
        positions = pa.array(np.cumsum(present) - 1, mask=~present)
        statistics = {name: column.take(positions) for name, column in statistics.items()}
    precisions = list(zip(dtypes, (step.compute_dtype for step in steps), strict=True))
    computed = {pair: dtype_name(lowest(*pair)) for pair in set(precisions)}
    scaled = [s.loss_scale if own is None else own for own, s in zip(scales, steps, strict=True)]
    columns = {
        **{
            name: pa.repeat(pa.scalar(getattr(record, name), SHARDS.field(name).type), len(rows))
            for name in ("attempt", "rank", "host")
        },
        "step": [step.number for step in steps],
        "time": [int(entry.time * 1e6) for entry in entries for _ in entry.rows],
        "kind": [entry.kind for entry in entries for _ in entry.rows],
        "call": [call for entry in entries for call in entry.calls],
        "seq": [entry.first_seq + n for entry in entries for n in range(len(entry.rows))],
        "name": names,
        "slot": slots,
        "module_type": types,
        "compute_dtype": [computed[pair] for pair in precisions],
        "shape": shapes,
        "global_shape": [row.layout.global_shape or row.shape for row in rows],
        "lr": lrs,
        "eps": epss,
        **_coded(dtypes, lambda dtype, _: dtype_name(dtype), "dtype"),
        **_coded(layouts, getattr, *_LAYOUT_COLUMNS),
        **_coded(scaled, lambda scale, _: None if scale is None else float(scale), "loss_scale"),
        **statistics,
    }
    if any(copies):
        columns["md5"] = list(map(md5_of, copies))
    for name in {name for extra in extras if extra for name in extra}:
        columns[name] = [extra.get(name) if extra else None for extra in extras]
    for column in SHARDS:
        if column.name not in columns:
            columns[column.name] = pa.nulls(len(rows), column.type)
    return pa.Table.from_pydict(columns, schema=SHARDS)
