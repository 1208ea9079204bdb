"""Looks for terms of an objective that are computed, and then give no gradient."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Found
from distprobe.probe.model.wrappers import module_type
from distprobe.probe.setup.facts import Fact
from distprobe.probe.setup.objective import CLASS_LOSSES, DISTANCES
from distprobe.probe.step.graph import Node, operands, operation
from distprobe.probe.torch_private import node_setting, saved_tensor

# A model's plain `loss` is often left aside for one that the job computes itself.
_SIDE_TERM = re.compile(r"(?i)[a-z]_loss|loss_[a-z]|(^|[._])(aux|kl|reg)([._]|$)|penalty")
_MOST = 8


def _is_term(value: Any) -> bool:
    return type(value) is Tensor and not value.ndim and value.grad_fn is not None


def _reach(reached: dict[str, bool], what: str, gradients: Any) -> None:
    reached[what] = True


torch_private.never_compile_alone(_reach)


class Offered:
    """The scalars with a graph that a model offers beside its output, and which get a gradient."""

    def __init__(self) -> None:
        self._reached: dict[str, bool] = {}
        # The number of this forward pass's first node. What is older is left from the last pass.
        self._since: int | None = None

    def _follow(self, what: str, term: Tensor) -> None:
        """A mean that is only for the log counts as reached, if what it is taken of is."""
        if torch_private.node_number(term.grad_fn) < (self._since or 0):
            return
        waiting: list[Node] = [] if self._reached.setdefault(what, False) else [term.grad_fn]
        for node in islice(waiting, 4 * _MOST):
            node.register_prehook(partial(_reach, self._reached, what))
            if torch_private.output_shape(node) == []:
                waiting += (n for n in operands(node) if n and not hasattr(n, "variable"))

    def backward_ended(self) -> None:
        self._since = None

    def by_module(self, name: str, module: nn.Module, returned: Found) -> None:
        if self._since is None:
            self._since = torch_private.next_node_number()
        for how, pairs in (("returns", returned), ("keeps", list(vars(module).items()))):
            for slot, value in pairs:
                if _is_term(value) and _SIDE_TERM.search(slot):
                    self._follow(f"the {slot} that {name} {how}", value)

    def attached(self, function: Any, args: Sequence[Any]) -> None:
        """An autograd Function may hang a scalar on an activation, as for a router's loss."""
        if torch_private.in_backward() or len(args) < 2 or not _is_term(args[1]):
            return
        if isinstance(args[0], Tensor) and args[0].ndim:
            self._follow(f"the scalar that is given to {function.__name__}.apply", args[1])

    def fact(self) -> Fact | None:
        unused = [what for what, reached in self._reached.items() if not reached]
        return {"terms": unused[:_MOST]} if unused else None


class Teachers:
    """The predictions that were made with no graph, in the shape of some that have one."""

    def __init__(self) -> None:
        self._trained: set[torch.Size] = set()
        self._students: set[int] = set()
        self._frozen: dict[torch.Size, tuple[int, str, Tensor]] = {}

    def saw(self, module: nn.Module, output: Tensor) -> None:
        if output.requires_grad:
            self._trained.add(output.shape)
            self._students.add(id(module))
        elif output.ndim > 1 and any(True for _ in module.children()):
            self._frozen[output.shape] = id(module), module_type(module), output.argmax(-1)

    def ignored_by(self, nodes: Sequence[Node]) -> Fact:
        """A teacher, if the only term with a graph is a class loss, and how often it agrees."""
        terms = [node for node in nodes if operation(node) in (*CLASS_LOSSES, *DISTANCES)]
        if len(terms) != 1 or operation(terms[0]) not in CLASS_LOSSES:
            return {}
        scores, target = saved_tensor(terms[0], "self"), saved_tensor(terms[0], "target")
        if scores is None or target is None:
            return {}
        for shape, (module, kind, chosen) in self._frozen.items():
            if shape[-1] == scores.shape[-1] and shape in self._trained:
                if module not in self._students:
                    fact: Fact = {"teacher": kind}
                    if chosen.numel() == target.numel() and chosen.device == target.device:
                        ignored = target == node_setting(terms[0], "ignore_index")
                        fact["labels_by_teacher"] = (
                            (chosen.reshape(target.shape) == target) | ignored
                        ).all()
                    return fact
        return {}


def compares_with_itself(nodes: Sequence[Node]) -> Fact:
    """A distance in the objective whose two sides are one tensor."""
    for node in nodes:
        if (name := operation(node)) == "Sub":
            one, *other = node.next_functions
            if one[0] is not None and other == [one] and node_setting(node, "alpha") == 1:
                return {"with_itself": name}
        elif name in DISTANCES:
            guess, target = saved_tensor(node, "self"), saved_tensor(node, "target")
            if guess is not None and target is not None and guess.numel():
                places = {(x.data_ptr(), x.shape, x.stride()) for x in (guess, target)}
                if len(places) == 1:
                    return {"with_itself": name}
    return {}


class FlatSoftmax:
    """Whether a softmax of the objective gets the same gradient for every class, which cancels."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._flat: list[Tensor] = []
        self._handles = [
            node.register_prehook(partial(self._arrives, node_setting(node, "dim")))
            for node in [node for node in nodes if operation(node) == "Softmax"][:_MOST]
        ]

    def _arrives(self, dim: int, gradients: Sequence[Any]) -> None:
        gradient = gradients[0]
        if torch_private.is_plain(gradient) and gradient.ndim and gradient.numel():
            with torch_private.unobserved():
                least, most = gradient.detach().aminmax(dim=dim)
                self._flat.append((least == most).all() & (most != 0).any())

    def close(self) -> Fact:
        for handle in self._handles:
            handle.remove()
        flat = [each for each in self._flat if each.device == self._flat[0].device]
        return {"flat_softmax": torch.stack(flat).any()} if flat else {}


torch_private.never_compile_alone(FlatSoftmax._arrives)
