"""Measured tensors on their way to becoming a table of the shard schema.

Rows wait as cells in flat lists. An object for each would make Python's garbage collector go
through the job's whole heap every few steps.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from distprobe.format.attempts import RankRecord
from distprobe.format.schema import SHARDS
from distprobe.format.tensors import SavedTensor
from distprobe.probe.model.inspection import least_precise
from distprobe.probe.model.layouts import Layout
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.copies import Copy, md5_of
from distprobe.stats import PieceLike, Readings
from distprobe.stats.transfer import HostCopy

_PLAIN = ("kind", "name", "slot", "module_type", "shape")
_PLACE = ("layout", "shard", "n_shards", "n_replicas", "first_rank", "reduce_scale")
# What `take_apart` keeps of an item, and what `Rows.add` adds when it becomes a row.
CELLS = (
    *("name", "slot", "module_type", "dtype", "shape", "layout"),
    *("measured", "scale", "lr", "eps", "extra", "copies", "seq"),
)
STAMPS = ("step", "kind", "time", "call")
_SCALE, _COPIES, _SEQ = map(CELLS.index, ("scale", "copies", "seq"))

Rate = float | HostCopy | None


@dataclass(eq=False)
class Step:
    """What the rows of one step share. Its precision and scale are learnt as it runs."""

    number: int
    compute_dtype: torch.dtype | None = None
    loss_scale: float | HostCopy | None = None
    next_seq: int = 0
    # The last `call`, by kind, slot and name.
    calls: dict[str, dict[str, dict[str, int]]] = field(default_factory=dict)

    def places(self, count: int) -> range:
        """Take the next places in the step's order."""
        self.next_seq += count
        return range(self.next_seq - count, self.next_seq)


class Item(NamedTuple):
    """A tensor to record. With no tensor, it records that a parameter has no gradient."""

    name: str
    tensor: Tensor | None
    layout: Layout
    slot: str = ""
    module_type: str | None = None
    # The loss scale to divide out.
    scale: float | Tensor | None = None
    lr: Rate = None
    eps: Rate = None
    # For a missing tensor, or one that was widened to be computed, what it stands for.
    like: Tensor | None = None
    # Values of further columns, or ones that replace a statistic.
    extra: Mapping[str, Any] | None = None
    # Its place in the step's order, if that was taken before it was read.
    seq: int | None = None


# An item's fields in a plain tuple, which is made and read in a fraction of the time.
ItemLike = tuple[Any, ...]


def item_of(
    weight: Weight,
    placed: tuple[Tensor | None, Layout],
    slot: str = "",
    scale: float | Tensor | None = None,
    rates: tuple[Rate, Rate] = (None, None),
    like: Tensor | None = None,
    seq: int | None = None,
) -> ItemLike:
    """An item about one of a model's weights, which come by the thousand in each step."""
    (tensor, layout), (lr, eps) = placed, rates
    return weight.name, tensor, layout, slot, weight.module_type, scale, lr, eps, like, None, seq


# Rows with the same shape share one tuple.
_shape = lru_cache(maxsize=4096)(tuple)


def take_apart(
    items: Sequence[ItemLike], copies: Callable[[Item], tuple[Copy, ...]] | None
) -> tuple[list[Any], list[PieceLike]]:
    """The items' cells, and the pieces to measure."""
    cells: list[Any] = []
    pieces: list[PieceLike] = []
    for name, tensor, layout, slot, module_type, scale, lr, eps, like, extra, seq in items:
        if measured := tensor is not None:
            pieces.append((tensor, layout.region, scale))
        shaped: Any = tensor if like is None else like
        cells += (name, slot, module_type, shaped.dtype, _shape(shaped.shape), layout)
        cells += (measured, scale, lr, eps, extra, (), seq)
    if copies is not None:
        cells[_COPIES :: len(CELLS)] = map(copies, map(Item._make, items))
    return cells, pieces


@dataclass
class Rows:
    cells: list[Any] = field(default_factory=list)
    stamps: list[Any] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.stamps) // len(STAMPS)

    def add(self, step: Step, kind: str, time: float, cells: list[Any]) -> None:
        """Add the rows that `cells` describe. Unless they have places, they come next in `step`."""
        by_slot, stamps = step.calls.setdefault(kind, {}), self.stamps
        for at in range(0, len(cells), len(CELLS)):
            name, slot = cells[at], cells[at + 1]
            if (calls := by_slot.get(slot)) is None:
                calls = by_slot[slot] = {}
            call = calls[name] = calls.get(name, -1) + 1
            stamps += (step, kind, time, call)
        if cells and cells[_SEQ] is None:
            cells[_SEQ :: len(CELLS)] = step.places(len(cells) // len(CELLS))
        if isinstance(step.loss_scale, HostCopy):
            # The writer must not touch a device's tensor, and the step has this one's value.
            scales = cells[_SCALE :: len(CELLS)]
            cells[_SCALE :: len(CELLS)] = [
                step.loss_scale if isinstance(scale, Tensor) else scale for scale in scales
            ]
        self.cells += cells

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        joined = Rows()
        for rows in parts:
            joined.cells += rows.cells
            joined.stamps += rows.stamps
        return joined

    def column(self, name: str) -> list[Any]:
        return self.cells[CELLS.index(name) :: len(CELLS)]

    def copies_arrived(self) -> list[bool]:
        """For each row, whether its whole tensors have reached the host."""
        return [not own or all(copy.ready() for copy in own) for own in self.column("copies")]

    def select(self, chosen: Iterable[bool]) -> "Rows":
        rows = Rows()
        for n in itertools.compress(itertools.count(), chosen):
            rows.cells += self.cells[n * len(CELLS) : (n + 1) * len(CELLS)]
            rows.stamps += self.stamps[n * len(STAMPS) : (n + 1) * len(STAMPS)]
        return rows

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

    def ready(self) -> bool:
        """Whether all of it has reached the host."""
        scales = (step.loss_scale for step in set(self.rows.stamps[:: len(STAMPS)]))
        copies = filter(None, self.rows.column("copies") + self.unlisted.column("copies"))
        return (
            self.readings.ready()
            and all(scale.ready() for scale in scales if isinstance(scale, HostCopy))
            and all(copy.ready() for own in copies for copy in own)
        )

    def split(self) -> tuple["Batch", "Batch"]:
        """The rows that have reached the host, and the others."""
        readings, measured = iter(self.readings.arrived()), self.rows.column("measured")
        here = [
            (not has_reading or next(readings)) and copied
            for has_reading, copied in zip(measured, self.rows.copies_arrived(), strict=True)
        ]
        unlisted = self.unlisted.copies_arrived()

        def part(arrived: bool) -> Batch:
            chosen = [each is arrived for each in here]
            return Batch(
                self.rows.select(chosen),
                self.readings.select(itertools.compress(chosen, measured)),
                self.unlisted.select(each is arrived for each in unlisted),
            )

        return part(True), part(False)

    def __bool__(self) -> bool:
        return bool(self.rows or self.unlisted)

    @cached_property
    def urgent(self) -> bool:
        """True if it holds tensor copies or a non-finite value. It must be ready."""
        has_copies = bool(self.unlisted) or any(self.rows.column("copies"))
        return has_copies or self.readings.any_non_finite()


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


@lru_cache(maxsize=4)
def _described(
    distinct: tuple[tuple[Any, ...], ...], attempt: int, rank: int, host: str
) -> pa.Table:
    """A job's steps have the same tensors, so the table is kept for the next rows."""
    *plain, layouts, dtypes, lows = map(list, zip(*distinct, strict=True))
    columns = dict(zip(_PLAIN, plain, strict=True))
    own = {"attempt": attempt, "rank": rank, "host": host}
    shapes = zip(layouts, columns["shape"], strict=True)
    columns |= {
        **{name: [value] * len(distinct) for name, value in own.items()},
        **{name: list(map(attrgetter(name), layouts)) for name in (*_PLACE, "dp_rank", "dp_size")},
        "global_shape": [layout.global_shape or shape for layout, shape in shapes],
        "dtype": list(map(dtype_name, dtypes)),
        "compute_dtype": list(map(_lowest_name, dtypes, lows)),
    }
    return pa.Table.from_pydict(columns, pa.schema(map(SHARDS.field, columns)))


@cache
def _lowest_name(*dtypes: torch.dtype | None) -> str | None:
    return dtype_name(least_precise(*dtypes))


def _descriptions(rows: dict[str, list[Any]], record: RankRecord) -> dict[str, pa.Array]:
    """The columns that a tensor's rows share step after step, each worked out once."""
    plain, layouts = [rows[name] for name in _PLAIN], rows["layout"]
    precisions = rows["dtype"], [step.compute_dtype for step in rows["step"]]
    keys = zip(*plain, map(id, layouts), *precisions, strict=True)
    firsts: dict[Any, int] = {}
    like = np.fromiter(map(firsts.setdefault, keys, itertools.count()), np.int64, len(layouts))
    distinct = tuple([(*key[:-3], layouts[n], *key[-2:]) for key, n in firsts.items()])
    table = _described(distinct, record.attempt, record.rank, record.host)
    taken = table.take(np.searchsorted(list(firsts.values()), like))
    return dict(zip(table.column_names, taken.columns, strict=True))


def _numbers(cells: list[Any]) -> list[float | None]:
    """Scales or rates. One that a stuck or failed device has not delivered is null."""
    values = {
        cell: cell.number() if isinstance(cell, HostCopy) else float(cell)
        for cell in set(cells) - {None}
    }
    return list(map(values.get, cells))


def _table(rows: dict[str, list[Any]], readings: Readings, record: RankRecord) -> pa.Table:
    statistics, count = readings.columns(), len(rows["name"])
    if not all(rows["measured"]):
        present = np.array(rows["measured"])
        positions = pa.array(np.cumsum(present) - 1, mask=~present)
        statistics = {name: column.take(positions) for name, column in statistics.items()}
    steps = rows["step"]
    scales = [s.loss_scale if x is None else x for x, s in zip(rows["scale"], steps, strict=True)]
    columns = {
        **_descriptions(rows, record),
        **{name: rows[name] for name in ("call", "seq")},
        **{name: _numbers(rows[name]) for name in ("lr", "eps")},
        "step": [step.number for step in steps],
        "time": (np.array(rows["time"]) * 1e6).astype(np.int64),
        "loss_scale": _numbers(scales),
        **statistics,
    }
    if any(rows["copies"]):
        columns["md5"] = list(map(md5_of, rows["copies"]))
    for name in {name for extra in filter(None, rows["extra"]) for name in extra}:
        usual = columns[name].to_pylist() if name in statistics else [None] * count
        pairs = zip(rows["extra"], usual, strict=True)
        columns[name] = [extra.get(name, value) if extra else value for extra, value in pairs]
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


def finish(batches: Sequence[Batch], record: RankRecord) -> Finished:
    """Batches that have reached the host, as shard rows."""
    rows = Rows.join([batch.rows for batch in batches]).columns()
    unlisted = Rows.join([batch.unlisted for batch in batches]).columns()
    readings = Readings.join([batch.readings for batch in batches])
    table = _table(rows, readings, record) if rows["name"] else SHARDS.empty_table()
    last = max(step.number for step in {*rows["step"], *unlisted["step"]})
    return Finished(last, table, _tensors(rows, record) + _tensors(unlisted, record))
