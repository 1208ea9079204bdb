"""What the pulse has measured of one step, in a form that becomes rows only if it is needed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from distprobe.probe.model.layouts import Layout
from distprobe.probe.output.rows import Batch, Rate, Rows, Step
from distprobe.stats import Readings, StatsOptions, accumulator
from distprobe.stats.transfer import HostCopy

KIND = "pulse"
# The kind of the gradients that have come back to the first block. They are only ever pooled.
RETURNED = "activation_grad"
OPTIONS = StatsOptions(histogram=False, sketch=0)
# The slots of a pulse row whose gradients do not merge to their exact norm.
UNPLACED, PARTIAL = "unplaced", "partial"
_SLOTS = {"global": "", "local": UNPLACED, "partial": PARTIAL}
_LINEAR = [accumulator.MIN, accumulator.MAX, accumulator.SUM, accumulator.ABS_SUM]


class Described(NamedTuple):
    name: str
    slot: str
    module_type: str | None
    dtype: torch.dtype
    shape: torch.Size
    layout: Layout
    # Its place in the step's order, if that was taken before it was read.
    seq: int | None = None


@dataclass(frozen=True)
class Tensors:
    """The tensors of a sample. Step after step, the gradients' samples share one of these."""

    each: Sequence[Described]
    # For gradients, the position of each one's rates among those of the sample.
    groups: Sequence[int] = ()

    @cached_property
    def shares(self) -> np.ndarray:
        """For each tensor, the factor with which the squares of all its replicas add up to one."""
        layouts = (tensor.layout for tensor in self.each)
        copies = [(each.n_replicas or 1) if each.layout == "global" else 1 for each in layouts]
        return np.array(copies, np.float64)[:, None] ** -0.5

    @cached_property
    def slot(self) -> str:
        slots = {_SLOTS[tensor.layout.layout] for tensor in self.each} if self.groups else set()
        return PARTIAL if PARTIAL in slots else UNPLACED if UNPLACED in slots else ""

    @cached_property
    def layout(self) -> Layout:
        first = self.each[0].layout
        return Layout(first_rank=first.first_rank, dp_rank=first.dp_rank, dp_size=first.dp_size)


@dataclass
class Sample:
    """The tensors of one kind that the pulse has measured in a step."""

    step: Step
    kind: str
    time: float
    tensors: Tensors
    readings: Readings
    # The learning rate and epsilon of each of the optimizer's groups.
    rates: Sequence[tuple[Rate, Rate]] = ()
    # Whether a probe gives these tensors their rows in this step anyway.
    has_rows: bool = False
    # A place in the step's order for each that has none yet, and last one for the pulse's row.
    places: Sequence[int] = ()

    def __len__(self) -> int:
        return len(self.tensors.each)

    def ready(self) -> bool:
        numbers = (self.step.loss_scale, *(rate for rates in self.rates for rate in rates))
        return self.readings.ready() and all(n.ready() for n in numbers if isinstance(n, HostCopy))

    def batch(self) -> Batch:
        """A row for each tensor."""
        rates = [self.rates[group] for group in self.tensors.groups] or [(None, None)] * len(self)
        cells: list[Any] = []
        each = zip(self.tensors.each, rates, self.places[:-1], strict=True)
        for (*what, shape, layout, own), rate, place in each:
            seq = place if own is None else own
            # They were hashed as if they were whole, so a shard's hashes would not add up.
            unhashed = None if layout.region is None else {"fingerprint": None}
            cells += (*what, tuple(shape), layout, True, None, *rate, unhashed, (), seq)
        (rows := Rows()).add(self.step, self.kind, self.time, cells)
        return Batch(rows, self.readings, Rows())

    def pool(self, accumulators: np.ndarray, rows: Rows) -> np.ndarray:
        """Add the pulse's row to `rows`, and return its accumulator.

        It describes the tensors end to end, each divided by the root of its number of replicas.
        """
        scaled, shares, tensors = accumulators.copy(), self.tensors.shares, self.tensors
        scaled[:, _LINEAR] *= shares
        scaled[:, accumulator.M2 : accumulator.M2 + 1] *= shares * shares
        pooled = accumulator.merge(scaled, OPTIONS)
        what = (self.kind, tensors.slot, None, tensors.each[0].dtype)
        rate = self.rates[tensors.groups[0]] if tensors.groups else (None, None)
        shape = (int(pooled[accumulator.NUMEL]),)
        cells = [*what, shape, tensors.layout, True, None, *rate, None, (), self.places[-1]]
        rows.add(self.step, KIND, self.time, cells)
        return pooled


def rms_of(accumulators: np.ndarray) -> np.ndarray:
    """The root mean square of the finite values of each accumulator, or 0 if it has none."""
    fields = accumulators.T
    finite = np.maximum(
        fields[accumulator.NUMEL] - fields[accumulator.NAN] - fields[accumulator.INF], 1
    )
    squares = fields[accumulator.M2] / finite + (fields[accumulator.SUM] / finite) ** 2
    return np.sqrt(np.maximum(squares, 0)) * np.exp2(fields[accumulator.UNIT])
