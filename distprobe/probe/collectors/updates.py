"""The `updates` probe: the weights after an optimizer's step minus the weights before it."""

import math
from collections import Counter
from dataclasses import dataclass

from torch import Tensor

from distprobe.format.wording import some
from distprobe.probe import torch_private
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.output.recorder import quietly
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update

# The differences are computed and read in batches of about this many elements.
_BATCH = 2**24


@dataclass(eq=False)
class _Before:
    """Each weight, and its values before the step with the sign turned."""

    update: Update
    copies: list[tuple[Weight, Tensor]]


def _device_bytes(placed: Placed) -> int:
    """What reading an update takes. All ranks count the same, even if their shards are uneven."""
    tensor, layout = placed
    if tensor.is_cpu:
        return 0
    size, count = tensor.element_size(), tensor.numel()
    if layout.global_shape is not None:
        count = -(-math.prod(layout.global_shape) // (layout.n_shards or 1))
    return count * (size + 4 if size < 4 else size)


class Updates(Collector):
    """Copies the weights for the length of the update.

    If their copies do not fit in the device budget, the weights take turns, a group on each step.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # By the id of the optimizer.
        self._before: dict[int, _Before] = {}
        # How often the weights that begin with this name have been captured.
        self._turns: Counter[str] = Counter()

    def before_update(self, update: Update) -> None:
        if update.replayed is None:
            self.before_replay(update)

    def before_replay(self, update: Update) -> None:
        weights = update.among(self.context.weights("update"))
        found = [(w, value) for w in weights if w.trainable() and (value := w.value()) is not None]
        if not found:
            return
        budget = self.context.rows.device_budget
        chosen, size = self._whose_turn(found)
        on_device = next((tensor for _, (tensor, _) in chosen if not tensor.is_cpu), None)
        if on_device is None or budget.allows(on_device, size, "some updates are not read"):
            with quietly():
                copies = torch_private.negated([tensor for _, (tensor, _) in chosen])
            weights = [weight for weight, _ in chosen]
            before = _Before(update, list(zip(weights, copies, strict=True)))
            self._before[id(update.optimizer)] = before
            budget.hold(before, size)

    def _whose_turn(
        self, found: list[tuple[Weight, Placed]]
    ) -> tuple[list[tuple[Weight, Placed]], int]:
        """The weights whose update is read in this step, and the device memory that this takes."""
        budget, warn = self.context.rows.device_budget, self.context.errors.warn
        sizes = [_device_bytes(placed) for _, placed in found]
        if sum(sizes) <= budget.limit:
            return found, sum(sizes)
        groups: list[list[tuple[Weight, Placed]]] = [[]]
        totals, too_large = [0], []
        for each, size in zip(found, sizes, strict=True):
            if size > budget.limit:
                too_large.append(each[0].name)
                continue
            if totals[-1] + size > budget.limit:
                groups.append([])
                totals.append(0)
            groups[-1].append(each)
            totals[-1] += size
        outcomes = []
        if len(groups) > 1:
            outcomes.append(f"reads each weight on one captured step in {len(groups)}")
        if too_large:
            outcomes.append(f"leaves out {some(too_large)}")
        warn(
            "device budget for updates",
            f"the updates probe {' and '.join(outcomes)}, since reading all would take "
            f"{sum(sizes):,} bytes of device memory: {budget.remedy}",
        )
        turn = self._turns[found[0][0].name] % len(groups)
        self._turns[found[0][0].name] += 1
        return groups[turn], totals[turn]

    def after_update(self, update: Update) -> None:
        # A trainer with master weights copies them into the model after its optimizer's step.
        if update.optimizer is not None and id(update.optimizer) in self._before:
            self._record(self._before.pop(id(update.optimizer)))

    def end(self) -> None:
        for key in list(self._before):
            self._record(self._before.pop(key))

    def _record(self, before: _Before) -> None:
        update, copies = before.update, before.copies
        copies.reverse()
        while copies:
            items, changes, afters, count = [], [], [], 0
            with quietly():
                while copies and count < _BATCH:
                    weight, change = copies.pop()
                    if (value := weight.value()) is not None:
                        # The difference of two bf16 numbers need not be one.
                        changes.append(change.float() if change.element_size() < 4 else change)
                        afters.append(value[0])
                        items.append(update.item(weight, (changes[-1], value[1]), like=value[0]))
                        count += change.numel()
                if items:
                    torch_private.add_in_place(changes, afters)
            self.context.rows.record("update", items)
