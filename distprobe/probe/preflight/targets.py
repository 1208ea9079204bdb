"""The targets of a loss, and which of them the backward pass shows to count."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.step.criteria import criterion_of, nodes_under


class Target:
    """A job may leave targets out by `ignore_index`, or by a mask on the unreduced loss."""

    def __init__(self, node: Any, values: Tensor, ignored: int | None) -> None:
        self.values = values.clone()
        self.counted = values == values if ignored is None else values != ignored
        if not torch_private.compiles_backward():
            node.register_prehook(self._arrives)

    def _arrives(self, gradients: Sequence[Tensor | None]) -> None:
        if type(gradient := gradients[0]) is Tensor and gradient.shape == self.values.shape:
            with torch_private.unobserved():
                self.counted = self.counted & (gradient != 0)


def targets_under(loss: Tensor) -> list[Target]:
    """Those of torch's loss functions, and the indices of a cross-entropy written with `gather`."""
    found = []
    for name, node in nodes_under(loss):
        if criterion := criterion_of(name, node):
            found.append(Target(node, criterion.target, criterion.options.get("ignore_index")))
        elif name == "Gather" and (saved := torch_private.saved_by(node)):
            if type(saved["index"]) is Tensor:
                found.append(Target(node, saved["index"], None))
    return found
