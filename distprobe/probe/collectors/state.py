"""The `optimizer` probe, and the tensors of a model that a save holds."""

from collections.abc import Iterable

from distprobe.probe.model import quantized
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import is_dtensor
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector
from distprobe.probe.step.update import Update


def _values(weights: Iterable[Weight], slot: str = "") -> list[Item]:
    items = []
    for weight in weights:
        if (value := weight.value()) is None:
            continue
        # No tensor in a file has the values that one of torchao's stands for.
        if not quantized.is_torchao(value[0]):
            items.append(Item(weight.name, *value, slot, weight.module_type))
        if quantized.is_quantized(weight, value[0]):
            for name, part in quantized.saved_parts(weight, value[0]).items():
                items.append(Item(name, part, weight.topology.local, slot, weight.module_type))
    return items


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


class OptimizerState(Collector):
    """`optimizer`: every state tensor but the step counter."""

    def after_update(self, update: Update) -> None:
        weights = update.among(self.context.weights("optimizer_state"))
        if update.optimizer is None or not weights:
            return
        items = [
            update.item(weight, placed, slot)
            for weight in weights
            for slot, placed in update.storage.state(weight).items()
        ]
        self.context.rows.record("optimizer_state", items)
