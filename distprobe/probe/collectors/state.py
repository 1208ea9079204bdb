"""The probes of a model's state: params, buffers, optimizer, and what is saved."""

from collections.abc import Iterable

from distprobe.probe.model import quantized
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import is_dtensor
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector
from distprobe.probe.step.update import Update

# Four-bit codes take eight times their size as float32.
_DECODED = 8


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
            if not self.context.rows.device_budget.allows(
                stored[0], _DECODED * stored[0].nbytes, "large quantised weights are not read"
            ):
                continue
            with quietly():
                values, slot = quantized.decode(weight, stored)
            # Recorded at once, so that there is never a decoded copy of the whole model.
            items.append(Item(weight.name, *values, slot, weight.module_type))
            self.context.rows.record(kind, items)
            items = []
        self.context.rows.record(kind, items)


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
