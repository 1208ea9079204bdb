"""Describes the backward passes of one of an attempt's first steps."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Found
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.weights import Weight
from distprobe.probe.setup import idle, labels, objective, wiring
from distprobe.probe.setup.facts import Fact, Facts
from distprobe.probe.setup.optimizers import sizes
from distprobe.probe.step.graph import Node, is_layer, operation, walk
from distprobe.probe.torch_private import node_setting, saved_tensor

_MOST_PASSES, _MOST_NODES = 8, 2000


def _named(inputs: Found, name: str) -> Tensor | None:
    found = (tensor for slot, tensor in inputs if slot.rpartition(".")[2] == name)
    return next(filter(torch_private.is_plain, found), None)


class Passes:
    """The passes that lead up to one optimizer's step. `weights` are those that are sampled."""

    def __init__(self, facts: Facts, step: int, weights: Sequence[Weight], detailed: bool) -> None:
        self._facts, self._step, self._weights = facts, step, weights
        # Whether the terms of the loss are described, which are the same on most steps.
        self._detailed = detailed
        self.count = 0
        self._open: Fact | None = None
        self._weight: objective.LabelWeight | None = None
        self._softmax: idle.FlatSoftmax | None = None
        self._passes: list[Fact] = []

    def starts(
        self, loss: Tensor, model: Model, inputs: Found, scale: Any, teachers: idle.Teachers | None
    ) -> None:
        self.count += 1
        self.ends()
        if loss.grad_fn is None or model.inner is None:
            return
        # Of many passes, the first few and the last are kept.
        del self._passes[_MOST_PASSES - 1 :]
        near = list(islice(walk(loss.grad_fn, is_layer), _MOST_NODES))
        losses = [node for node in near if operation(node) in objective.CLASS_LOSSES]
        self._open = {
            "before": sizes(self._weights, gradients=True),
            "values": sizes(self._weights, gradients=False),
            "new_batch": bool(inputs),
        }
        target, ignored = _named(inputs, "labels"), labels.IGNORED
        if len(losses) == 1 and (saved := saved_tensor(losses[0], "target")) is not None:
            target, ignored = saved, node_setting(losses[0], "ignore_index")
            if not torch_private.compiles_backward():
                self._weight = objective.LabelWeight(losses[0], target != ignored)
                torch_private.never_compile_alone(objective.LabelWeight.arrives)
                self._open["scale"] = scale.clone() if isinstance(scale, Tensor) else scale or 1
        else:
            # The loss is fused or compiled, or has several terms.
            losses = []
        if target is not None and target.numel() and target.dtype == torch.int64:
            self._open |= labels.count_labels(target, ignored)
        else:
            target = None
        if self.count > 2:
            return
        nodes = list(walk(loss.grad_fn))
        leaves = (node.variable for node in nodes if hasattr(node, "variable"))
        self._open["for_inputs"] = not all(isinstance(leaf, nn.Parameter) for leaf in leaves)
        if torch_private.is_plain(loss):
            self._open |= objective.constant_part(loss, near)
        if self.count == 1:
            self._open |= wiring.stale_copy(nodes, model, self._step) | wiring.spliced(near)
            self._open |= idle.compares_with_itself(near)
            self._open["last_layer_frozen"] = wiring.last_layer_is_frozen(near)
            if teachers is not None and "constant" in self._open:
                self._open |= teachers.ignored_by(near)
            if not torch_private.compiles_backward():
                self._softmax = idle.FlatSoftmax(near)
        if self._detailed:
            for term in objective.terms(near):
                self._facts.add("term", self._step, term)
        if self.count == 1 and target is not None and losses:
            self._line_up(model.inner, inputs, nodes, losses[0], target, ignored)

    def _line_up(
        self,
        model: nn.Module,
        inputs: Found,
        nodes: list[Node],
        loss: Node,
        target: Tensor,
        ignored: int,
    ) -> None:
        scores = saved_tensor(loss, "self")
        classes = scores.shape[1] if scores is not None and scores.ndim > 1 else None
        mask, found = _named(inputs, "attention_mask"), labels.sequences(inputs, nodes)
        measured = [
            fact for tokens in found if (fact := labels.alignment(tokens, target, ignored, mask))
        ]
        if not measured:
            return
        tables = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
        about: Fact = {
            "causal": labels.is_causal(model, nodes),
            "over_vocabulary": classes in tables,
            "end_tokens": labels.end_tokens(model),
            "ignore_index": ignored,
        }
        ends = [(target == end).sum() for end in about["end_tokens"]]
        about["end_labels"] = torch.stack(ends).sum() if ends else None
        # A decoder's tokens may fit where an encoder's do not, so the best fit of all is kept.
        on_one_device = [fact for fact in measured if fact["equal"].device == target.device]
        following = labels.OFFSETS.index(1)
        shares = [
            f["equal"][following] / f["compared"][following].clamp(min=1) for f in on_one_device
        ]
        about["best_following"] = torch.stack(shares).max()
        self._facts.add("alignment", self._step, measured[0] | about)

    def ends(self) -> None:
        fact, weight, self._open, self._weight = self._open, self._weight, None, None
        if weight is not None:
            weight.close()
        softmax, self._softmax = self._softmax, None
        if fact is not None:
            fact |= softmax.close() if softmax else {}
            fact["after"] = sizes(self._weights, gradients=True)
            if weight is not None and weight.factor is not None:
                fact |= {"factor": weight.factor, "is_mean": weight.is_mean}
            self._passes.append(fact)

    def applied(self, about: Fact) -> None:
        """An optimizer is about to step."""
        self.ends()
        if not self._passes:
            return
        fact = about | {
            "passes": self.count,
            "name": self._weights[0].name if self._weights else None,
        }
        fact["applied"] = sizes(self._weights, gradients=True)
        for number, each in enumerate(self._passes):
            fact |= {f"{number}.{key}": value for key, value in each.items()}
        self._facts.add("update", self._step, fact)
