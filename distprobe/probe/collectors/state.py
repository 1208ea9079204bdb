"""The probes of a model's state: params, buffers, updates, optimizer, and what is saved."""

from collections.abc import Iterable

import torch
from torch import Tensor

from distprobe.probe.model import quantized
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import is_dtensor
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update


def _values(weights: Iterable[Weight], slot: str = "") -> list[Item]:
    placed = ((weight, weight.value()) for weight in weights)
    items = [Item(w.name, *value, slot, w.module_type) for w, value in placed if value is not None]
    # No tensor in a file has the values that one of torchao's stands for.
    return [item for item in items if item.tensor is None or not quantized.is_torchao(item.tensor)]


def saved_items(model: Model, label: str, buffers: bool = True) -> list[Item]:
    """Everything that the model's state dict holds, for the checkpoint `label`."""
    items = _values(model.parameters, label)
    for buffer in model.buffers:
        if buffers and buffer.is_saved():
            # DDP makes buffers equal as a forward starts. By now each rank has changed its own.
            shared = is_dtensor(buffer.held()) or model.topology.size == 1
            for item in _values([buffer], label):
                items.append(item if shared else item._replace(layout=model.topology.local))
    return items


class Values(Collector):
    """`params` and `buffers`, as the step's forward will use them."""

    def join(self, model: Model) -> None:
        for kind in ("param", "buffer"):
            weights = (weight for weight in self.context.weights(kind) if weight.model == model.key)
            self._record(kind, weights)

    def _record(self, kind: str, weights: Iterable[Weight]) -> None:
        items = []
        for weight in weights:
            if (stored := weight.value()) is None:
                continue
            if not quantized.is_quantized(weight, stored[0]):
                items.append(Item(weight.name, *stored, "", weight.module_type))
                continue
            with quietly():
                values, slot = quantized.decode(weight, stored)
            # Recorded at once, so that there is never a decoded copy of the whole model.
            items.append(Item(weight.name, *values, slot, weight.module_type))
            self.context.rows.record(kind, items)
            items = []
        self.context.rows.record(kind, items)


class Updates(Collector):
    """`updates`, which needs a copy of the selected weights for the length of the update."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[Update, list[tuple[Weight, Tensor]]] = {}

    def before_update(self, update: Update) -> None:
        copies = []
        with quietly():
            for weight in update.among(self.context.weights("update")):
                if weight.trainable() and (value := weight.value()) is not None:
                    copies.append((weight, value[0].clone()))
        self._before[update] = copies

    def after_update(self, update: Update) -> None:
        # A trainer with master weights copies them into the model after its optimizer's step.
        if update.optimizer is not None:
            self._record(update)

    def end(self) -> None:
        for update in list(self._before):
            self._record(update)

    def _record(self, update: Update) -> None:
        copies = self._before.pop(update, [])[::-1]
        while copies:
            weight, before = copies.pop()
            if (value := weight.value()) is not None:
                after, layout = value
                with quietly():
                    # The difference of two bf16 numbers need not be one.
                    change = before.float() if before.element_size() < 4 else before
                    torch.sub(after, change, out=change)
                self.context.rows.record(
                    "update", [update.item(weight, (change, layout), like=after)]
                )


class OptimizerState(Collector):
    """`optimizer`: every state tensor but the step counter."""

    def after_update(self, update: Update) -> None:
        weights = update.among(self.context.weights("optimizer_state"))
        if update.optimizer is None or not weights:
            return
        items = [
            update.item(weight, placed, slot=slot)
            for weight in weights
            for slot, placed in update.storage.state(weight).items()
        ]
        self.context.rows.record("optimizer_state", items)
