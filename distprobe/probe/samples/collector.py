"""Gives each loss function of each backward pass a row, with a list entry for each sample."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor

from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.samples.indices import Indices
from distprobe.probe.samples.losses import per_sample
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.criteria import criteria_under
from distprobe.stats.transfer import HostCopy, to_host

KIND = "sample"
_MAX_CRITERIA = 4
_COLUMNS = ("micro_batch", "sample_losses", "sample_labels", "sample_indices")


class _Lists(Mapping[str, Any]):
    """A row's own columns. The writer reads them once the row's statistics have reached the host,
    and these were sent before on the same stream."""

    def __init__(self, micro_batch: int, copy: HostCopy, indices: Indices) -> None:
        self._micro_batch, self._copy = micro_batch, copy
        self._indices, self._batches = indices, tuple(indices.recent)

    @cached_property
    def _values(self) -> dict[str, Any]:
        if not self._copy.ready():
            return dict.fromkeys(_COLUMNS)
        losses, counts, sums = self._copy.read().reshape(3, -1)
        means, indices = losses / counts.clip(min=1), self._indices.of(sums, self._batches)
        lists = (self._micro_batch, means.tolist(), counts.astype(int).tolist(), indices)
        return dict(zip(_COLUMNS, lists, strict=True))

    def __getitem__(self, column: str) -> Any:
        return self._values[column]

    def __iter__(self) -> Iterator[str]:
        return iter(_COLUMNS)

    def __len__(self) -> int:
        return len(_COLUMNS)


class Samples(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._indices: Indices | None = None
        self._is_near = True
        self._n_passes = 0

    def plan(self) -> None:
        if KIND not in self.context.catalog.planned:
            self.close()
        elif self._indices is None:
            self._indices = Indices(self.context.errors, lambda: self._is_near)

    def prepare(self, kinds: frozenset[str]) -> None:
        catalog, step = self.context.catalog, self.context.clock.known_step
        if self._indices is not None and step is not None:
            # A trainer may fetch a step's first batch during the step before.
            near = (KIND in catalog.kinds_at(step.number + ahead) for ahead in (1, 2))
            self._is_near = KIND in kinds or any(near)

    def backward(self, loss: Tensor) -> None:
        context, model = self.context, self.context.catalog.first
        if KIND not in context.clock.kinds or model is None or self._indices is None:
            return
        items, labels, layout = [], [], model.topology.local
        with quietly():
            for n, criterion in enumerate(criteria_under(loss)[:_MAX_CRITERIA]):
                if (values := per_sample(criterion)) is not None:
                    lists = _Lists(self._n_passes, to_host(values), self._indices)
                    means, slot = values[0] / values[1].clamp(min=1), str(n or "")
                    items.append(Item(criterion.function, means, layout, slot, extra=lists))
                    labels.append(Item(criterion.function, criterion.target, layout, slot))
        self._n_passes += 1
        context.rows.record(KIND, items)
        if context.settings.flight.steps:
            context.rows.keep("labels", labels)

    def end(self) -> None:
        self._n_passes = 0

    def close(self) -> None:
        if self._indices is not None:
            self._indices.close()
        self._indices = None
