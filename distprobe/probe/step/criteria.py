"""Finds torch's loss functions in the graph under a loss, with what each one was given.

Autograd has saved a loss function's arguments for the backward pass, so nothing is patched and
nothing is copied. A loss in compiled code or under activation checkpointing is not found.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.step.graph import is_layer, operation, walk

# By the operation of each function's autograd node.
_FUNCTIONS = {
    "NllLoss": "nll_loss",
    "NllLoss2D": "nll_loss",
    "MseLoss": "mse_loss",
    "SmoothL1Loss": "smooth_l1_loss",
    "HuberLoss": "huber_loss",
    "BinaryCrossEntropyWithLogits": "binary_cross_entropy_with_logits",
    "BinaryCrossEntropy": "binary_cross_entropy",
}
# A loss function is a few operations from the scalar, so the search need not enter the model.
_MAX_NODES = 48


@dataclass(frozen=True)
class Criterion:
    """One call of a loss function. `cross_entropy` shows as `nll_loss` of log-probabilities."""

    function: str
    prediction: Tensor
    target: Tensor
    # The function's other arguments, such as `ignore_index`, `weight` or `beta`.
    options: dict[str, Any]
    # The size of the prediction's first dimension, before the job flattened it for this function.
    n_samples: int


def _n_samples(node: Any, prediction: Tensor) -> int:
    n_rows = len(prediction) if prediction.dim() else 0
    while (node := node.next_functions[0][0]) is not None:
        name = operation(node)
        if name in ("View", "UnsafeView", "ReshapeAlias") and n_rows:
            shape = torch_private.shape_before(node)
            if shape and shape[0] and n_rows % shape[0] == 0:
                n_rows = shape[0]
        elif name not in ("LogSoftmax", "ToCopy", "Clone", "Div", "Mul", "Sigmoid"):
            break
    return n_rows


def criterion_of(name: str, node: Any) -> Criterion | None:
    """The call that made this node, if it is of a loss function and can be read."""
    if (function := _FUNCTIONS.get(name)) is None:
        return None
    saved = torch_private.saved_by(node)
    if saved is None or saved.get("self") is None or saved.get("target") is None:
        return None
    if "ignore_index" in saved:
        saved["ignore_index"] = torch_private.node_setting(node, "ignore_index")
    prediction, target = saved.pop("self"), saved.pop("target")
    if (
        type(prediction) is not Tensor
        or type(target) is not Tensor
        or torch_private.is_fake(prediction)
    ):
        return None
    return Criterion(
        function, prediction.detach(), target.detach(), saved, _n_samples(node, prediction)
    )


def nodes_under(loss: Tensor) -> Iterator[tuple[str, Any]]:
    """The autograd nodes between `loss` and the model, nearest first, each with its operation."""
    nodes = walk(loss.grad_fn, lambda name: name in _FUNCTIONS or is_layer(name))
    return ((operation(node), node) for node in islice(nodes, _MAX_NODES))


def criteria_under(loss: Tensor) -> list[Criterion]:
    """The calls of loss functions from which `loss` was computed, the nearest first."""
    return list(filter(None, (criterion_of(*found) for found in nodes_under(loss))))
