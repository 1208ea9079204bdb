"""Measured tensors on their way to becoming a table of the shard schema.

Rows wait as cells in flat lists. An object for each would make Python's garbage collector go
through the job's whole heap every few steps.
"""

from collections.abc import Callable, Mapping, Sequence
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

_PLACE = ("layout", "shard", "n_shards", "n_replicas", "first_rank", "reduce_scale")
# What `cells` keeps of an item, and what `stamp` adds when it becomes a row.
CELLS = (
    *("name", "slot", "module_type", "dtype", "shape", "layout"),
    *("measured", "scale", "lr", "eps", "extra", "copies"),
)
STAMPS = ("step", "kind", "time", "call", "seq")


@dataclass(eq=False)
class Step:
    """What the rows of one step share. Its precision and scale are learnt as it runs."""

    number: int
    compute_dtype: torch.dtype | None = None
    loss_scale: float | Tensor | None = None
    next_seq: int = 0
    calls: dict[tuple[str, str, str], int] = field(default_factory=dict)

    def next_call(self, kind: str, name: str, slot: str) -> int:
        key = (kind, name, slot)
        call = self.calls[key] = self.calls.get(key, -1) + 1
        return call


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

    def cells(self, copies: tuple[Copy, ...]) -> tuple[Any, ...]:
        name, tensor, layout, slot, module_type, scale, lr, eps, like, extra = self
        shaped: Any = tensor if like is None else like
        described = (name, slot, module_type, shaped.dtype, tuple(shaped.shape), layout)
        return (*described, tensor is not None, scale, lr, eps, extra, copies)


@dataclass
class Rows:
    cells: list[Any] = field(default_factory=list)
    stamps: list[Any] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.stamps) // len(STAMPS)

    def add(self, step: Step, kind: str, time: float, cells: list[Any]) -> None:
        """Number the rows that `cells` describe, as the next of `step`."""
        for start in range(0, len(cells), len(CELLS)):
            call = step.next_call(kind, cells[start], cells[start + 1])
            self.stamps += (step, kind, time, call, step.next_seq)
            step.next_seq += 1
        self.cells += cells

    def columns(self) -> dict[str, list[Any]]:
        cells = {name: self.cells[n :: len(CELLS)] for n, name in enumerate(CELLS)}
        return cells | {name: self.stamps[n :: len(STAMPS)] for n, name in enumerate(STAMPS)}


@dataclass(frozen=True)
class Batch:
    """Rows, and the readings of the measured ones in the same order."""

    rows: Rows
    readings: Readings
    # These only carry copies, and go into no shard.
    unlisted: Rows


@dataclass(frozen=True)
class Finished:
    """Rows that are ready to be written, up to `step`, and the whole tensors that go with them."""

    step: int
    table: pa.Table
    tensors: list[tuple[SavedTensor, Tensor]]

    def by_step(self) -> list["Finished"]:
        steps = {*pc.unique(self.table["step"]).to_pylist(), *(s.step for s, _ in self.tensors)}
        return [
            Finished(
                step,
                self.table.filter(pc.equal(self.table["step"], step)),
                [piece for piece in self.tensors if piece[0].step == step],
            )
            for step in sorted(steps)
        ]


def dtype_name(dtype: torch.dtype | None) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _coded(values: Sequence[Any], convert: Callable[..., Any], *names: str) -> dict[str, pa.Array]:
    """Columns of a few distinct objects, each of which is converted once."""
    distinct = dict(zip(map(id, values), values, strict=True))
    codes = {key: code for code, key in enumerate(distinct)}
    indices = pa.array([codes[id(value)] for value in values], pa.int32())
    converted = {name: [convert(value, name) for value in distinct.values()] for name in names}
    return {
        n: pa.array(column, SHARDS.field(n).type).take(indices) for n, column in converted.items()
    }


def _table(rows: dict[str, list[Any]], readings: Readings, record: RankRecord) -> pa.Table:
    statistics, count = readings.columns(), len(rows["name"])
    if not all(rows["measured"]):
        present = np.array(rows["measured"])
        positions = pa.array(np.cumsum(present) - 1, mask=~present)
        statistics = {name: column.take(positions) for name, column in statistics.items()}
    steps, layouts = rows["step"], rows["layout"]
    lows = [step.compute_dtype for step in steps]
    computed = {
        low: {d: dtype_name(lowest(d, low)) for d in set(rows["dtype"])} for low in set(lows)
    }
    scales = [s.loss_scale if x is None else x for x, s in zip(rows["scale"], steps, strict=True)]
    columns = {
        **{name: rows[name] for name in ("kind", "name", "slot", "call", "seq", "module_type")},
        **{name: rows[name] for name in ("shape", "lr", "eps")},
        **{
            name: pa.repeat(pa.scalar(getattr(record, name), SHARDS.field(name).type), count)
            for name in ("attempt", "rank", "host")
        },
        "step": [step.number for step in steps],
        "time": (np.array(rows["time"]) * 1e6).astype(np.int64),
        "compute_dtype": [computed[low][d] for d, low in zip(rows["dtype"], lows, strict=True)],
        "global_shape": [x.global_shape or s for x, s in zip(layouts, rows["shape"], strict=True)],
        **_coded(rows["dtype"], lambda dtype, _: dtype_name(dtype), "dtype"),
        **_coded(layouts, getattr, *_PLACE, "dp_rank", "dp_size"),
        **_coded(scales, lambda scale, _: None if scale is None else float(scale), "loss_scale"),
        **statistics,
    }
    if any(rows["copies"]):
        columns["md5"] = list(map(md5_of, rows["copies"]))
    for name in {name for extra in filter(None, rows["extra"]) for name in extra}:
        columns[name] = [extra.get(name) if extra else None for extra in rows["extra"]]
    absent = {f.name: pa.nulls(count, f.type) for f in SHARDS if f.name not in columns}
    return pa.Table.from_pydict(columns | absent, schema=SHARDS)


def _tensors(rows: dict[str, list[Any]], record: RankRecord) -> list[tuple[SavedTensor, Tensor]]:
    def saved(n: int, copy: Copy) -> SavedTensor:
        layout, shape = rows["layout"][n], rows["shape"][n]
        return SavedTensor(
            attempt=record.attempt,
            step=rows["step"][n].number,
            rank=record.rank,
            **{name: rows[name][n] for name in ("kind", "name", "slot", "call")},
            dtype=str(dtype_name(rows["dtype"][n])),
            shape=list(shape),
            global_shape=list(layout.global_shape or shape),
            **{name: getattr(layout, name) for name in _PLACE},
            spans=layout.region and layout.region.spans,
            directions=copy.purpose == "directions",
        )

    copies = ((n, copy) for n, own in enumerate(rows["copies"]) for copy in own)
    return [(saved(n, copy), copy.tensor) for n, copy in copies if copy.purpose != "md5"]


def finish(batch: Batch, record: RankRecord) -> Finished:
    """The batch as shard rows. This waits for the device, so it belongs on the writer's thread."""
    rows, unlisted = batch.rows.columns(), batch.unlisted.columns()
    table = _table(rows, batch.readings, record) if batch.rows else SHARDS.empty_table()
    last = max(step.number for step in (*rows["step"][-1:], *unlisted["step"]))
    return Finished(last, table, _tensors(rows, record) + _tensors(unlisted, record))
