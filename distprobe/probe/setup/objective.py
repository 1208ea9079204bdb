"""Describes the terms of a loss: what each is given, in which shape and range."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from distprobe.probe.setup.facts import Fact
from distprobe.probe.step.graph import Node, is_rescaling, operands, operation, source
from distprobe.probe.torch_private import node_setting, output_shape, saved_tensor

CLASS_LOSSES = ("NllLoss", "NllLoss2D")
_TARGET_LOSSES = ("BinaryCrossEntropyWithLogits", "BinaryCrossEntropy")
DISTANCES = ("MseLoss", "SmoothL1Loss", "HuberLoss")
_NORMALISERS = ("LogSoftmax", "Softmax", "Logsumexp", "Sigmoid")
# A job that pairs every sample with every other on purpose makes a row or a column with these.
_PAIRING = ("Unsqueeze", "T", "Transpose", "Permute")
# The ranges are read from so many rows, since logits can take gigabytes.
_ROWS = 16
_MOST_TERMS = 8


def _given(node: Node) -> Fact:
    found = source(node)
    scaled = is_rescaling(found) and operands(found)[0] is not None
    return {"given": operation(source(found) if scaled else found), "scaled": scaled}


def _class_scores(scores: Tensor) -> Fact:
    """Whether each row holds log-probabilities, probabilities or neither."""
    rows = scores[:_ROWS].float()
    return {
        "highest": rows.max(),
        "lowest": rows.min(),
        "log_total": rows.logsumexp(-1).abs().max(),
        "total_error": (rows.sum(-1) - 1).abs().max(),
    }


def _class_loss(node: Node) -> Fact:
    if (scores := saved_tensor(node, "self")) is None or not scores.numel():
        return {}
    rows = scores[0, :, 0].T if scores.ndim == 4 else scores.reshape(-1, scores.shape[-1])
    return _class_scores(rows)


def _target_loss(node: Node) -> Fact:
    guess, target = saved_tensor(node, "self"), saved_tensor(node, "target")
    if guess is None or target is None or not target.numel():
        return {}
    fact: Fact = {"target_min": target.min(), "target_max": target.max()}
    fact["below_0"] = (target < 0).sum() / target.numel()
    fact["above_1"] = (target > 1).sum() / target.numel()
    fact["below_minus_1"] = (target < -1).sum() / target.numel()
    own = [
        [1 if stride == 0 else size for size, stride in zip(t.shape, t.stride(), strict=True)]
        for t in (guess, target)
    ]
    # Each was expanded where the other was not.
    if all(shape != list(guess.shape) and max(shape) > 1 for shape in own) and own[0] != own[1]:
        fact |= {"broadcast": own, "shape": list(guess.shape)}
    return fact


def _divergence(node: Node) -> Fact | None:
    """`kl_div` leaves no node of its own, only xlogy(target, target) - target * input."""
    entropy, product = operands(node)
    if operation(entropy) not in ("", "Xlogy") or operation(product) != "Mul":
        return None
    target = saved_tensor(product, "self")
    if target is None or not target.numel() or target.ndim < 2 or not any(operands(product)[1:]):
        return None
    scores = _class_scores(target[:_ROWS].reshape(-1, target.shape[-1]))
    return {"loss": "KlDiv", "given": operation(source(product, 1))} | scores


def _crossed(node: Node, users: Sequence[Node]) -> Fact | None:
    """A column that met a row by accident, so that each sample is paired with every other."""
    shape, sides = output_shape(node), operands(node)
    if shape is None or len(sides) != 2 or len(shape) != 2 or not shape[0] == shape[1] > 1:
        return None
    shapes: list[list[int] | None] = []
    for side, slot in zip(sides, ("self", "other"), strict=True):
        if operation(side) == "Expand":
            side = operands(side)[0]
        if operation(side) in _PAIRING and operation(operands(side)[0]) != "Addmm":
            return None
        constant = saved_tensor(node, slot) if side is None else None
        shapes.append(output_shape(side) if constant is None else list(constant.shape))
    column, row = [shape[0], 1], [shape[0]]
    if None in shapes:
        # A difference does not keep its constant operand, so its use must show it to be an error.
        if operation(node) != "Sub" or not {"Pow", "Abs"} & set(map(operation, users)):
            return None
        shapes = [known or (row if column in shapes else column) for known in shapes]
    if shapes not in ([column, row], [row, column]):
        return None
    return {"loss": operation(node), "broadcast": shapes, "shape": shape}


def _term(node: Node, users: Sequence[Node]) -> Fact | None:
    name = operation(node)
    if name in CLASS_LOSSES:
        direct = all(operation(user) in ("Mul", "Div", "Add", "Mean") for user in users)
        reduced = direct and node_setting(node, "reduction") != 0
        return {"loss": "NllLoss", "reduced": reduced} | _given(node) | _class_loss(node)
    if name in (*_TARGET_LOSSES, *DISTANCES):
        reduced = node_setting(node, "reduction") != 0
        return {"loss": name, "reduced": reduced} | _given(node) | _target_loss(node)
    if name in _NORMALISERS:
        fact, shape = {"loss": name} | _given(node), output_shape(node)
        if name.endswith("Softmax") and shape:
            fact |= {"shape": shape, "classes": shape[node_setting(node, "dim")]}
        return fact
    if name in ("Sub", "Mul"):
        return _crossed(node, users) or (_divergence(node) if name == "Sub" else None)
    return None


def terms(nodes: Sequence[Node]) -> Iterator[Fact]:
    """A fact for each known function among the objective's `nodes`."""
    users = defaultdict(list)
    for node in nodes:
        for operand in operands(node):
            users[operand].append(node)
    found = filter(None, (_term(node, users[node]) for node in nodes))
    return (term for term, _ in zip(found, range(_MOST_TERMS), strict=False))


class LabelWeight:
    """How much each label of one cross-entropy counts in the gradient, once backward has run."""

    def __init__(self, node: Node, counted: Tensor) -> None:
        self.is_mean = node_setting(node, "reduction") == 1
        self.count = counted.sum()
        self.factor: Tensor | None = None
        self._counted: Tensor | None = counted
        self._handle = node.register_prehook(self.arrives)

    def arrives(self, gradients: Sequence[Tensor | None]) -> None:
        gradient, counted, self._counted = gradients[0], self._counted, None
        if type(gradient) is not Tensor or counted is None:
            return
        gradient = gradient.detach()
        if gradient.ndim == 0:
            self.factor = gradient.clone()
        elif gradient.shape == counted.shape:
            # Labels that differ in weight within one batch do so on purpose.
            most = torch.where(counted, gradient, -torch.inf).max()
            least = torch.where(counted, gradient, torch.inf).min()
            self.factor = torch.where(most == least, most, torch.nan)

    def close(self) -> None:
        self._handle.remove()
        self._counted = None


def _value(node: Node, depth: int = 0) -> Tensor | None:
    """What `node` computed, less the constants that were added, if its terms are known losses."""
    name, sides = operation(node), operands(node)
    if depth > _MOST_TERMS or output_shape(node) != []:
        return None
    if name == "Add" and node_setting(node, "alpha") == 1:
        values = [_value(side, depth + 1) for side in sides if side is not None]
        known = [value for value in values if value is not None]
        return sum(known[1:], known[0]) if len(known) == len(values) else None
    if (
        name in ("Mul", "Div")
        and len(sides) == 2
        and (None in sides)
        and (sides[0] or name == "Mul")
    ):
        factor = saved_tensor(node, "other" if sides[0] else "self")
        if factor is None or (value := _value(sides[0] or sides[1], depth + 1)) is None:
            return None
        return value * factor if name == "Mul" else value / factor
    guess, target = saved_tensor(node, "self"), saved_tensor(node, "target")
    if guess is None or target is None or guess.dtype != torch.float32:
        return None
    reduction = "mean" if node_setting(node, "reduction") == 1 else "sum"
    if name == "MseLoss":
        return nn.functional.mse_loss(guess, target, reduction=reduction)
    if name == "NllLoss":
        weight, ignored = saved_tensor(node, "weight"), node_setting(node, "ignore_index")
        return nn.functional.nll_loss(guess, target, weight, None, ignored, None, reduction)
    return None


def constant_part(loss: Tensor, nodes: Sequence[Node]) -> Fact:
    """The part of `loss` that has no graph behind it, where that can be worked out."""
    adds = any(operation(node) == "Add" and None in operands(node) for node in nodes)
    if not adds or loss.dtype != torch.float32 or (value := _value(loss.grad_fn)) is None:
        return {}
    return {"constant": loss.detach() - value, "loss": loss.detach()}
