"""Reads from a loss's graph how the weights, and the other ranks' outputs, come into it."""

from collections.abc import Sequence

from distprobe.probe import torch_private
from distprobe.probe.model.inspection import Model
from distprobe.probe.setup.facts import Fact
from distprobe.probe.step.graph import Node, is_rescaling, operands, operation, source

_PRODUCTS = ("Addmm", "Mm", "Bmm")
# These make a copy, and save nothing that a later backward pass would miss.
_COPIES = ("ToCopy", "Clone", "Cat", "Stack", "Add")
_MARK = "distprobe"


def stale_copy(nodes: Sequence[Node], model: Model, step: int) -> Fact:
    """A copy of a weight that an earlier step's graph had too, though the weight has changed."""
    for node in nodes:
        if operation(node) in _COPIES:
            for leaf in (each.variable for each in operands(node) if hasattr(each, "variable")):
                version = torch_private.version(leaf)
                made, then = node.metadata.setdefault((_MARK, id(leaf)), (step, version))
                names = (weight.name for weight in model.parameters if weight.leaf() is leaf)
                if made != step and then != version and (name := next(names, None)):
                    return {"stale": name, "stale_since": made, "stale_by": operation(node)}
    return {}


def last_layer_is_frozen(near: Sequence[Node]) -> bool:
    """Whether only the activations get a gradient, in each product that feeds the objective."""
    products = [node for node in near if operation(node) in _PRODUCTS]
    return bool(products) and all(sum(map(bool, operands(node))) == 1 for node in products)


def _pieces(node: Node) -> list[Node]:
    """What was joined to make `node`'s result, seen through a temperature."""
    if operation(node) in ("Mul", "Div"):
        sides = (source(node, n) for n in range(len(operands(node))))
        node = next((side for side in sides if operation(side) == "Cat"), None)
    along_rows = operation(node) == "Cat" and not torch_private.node_setting(node, "dim")
    return operands(node) if along_rows else []


def spliced(near: Sequence[Node]) -> Fact:
    """A product of the objective whose operand is joined from pieces, of which one has a graph."""
    for node in near:
        for position in range(len(operands(node))) if operation(node) in _PRODUCTS else ():
            pieces = _pieces(source(node, position))
            own = [n for n, piece in enumerate(pieces) if piece is not None]
            if len(pieces) > 1 and len(own) == 1:
                scalings = (n for n in near if operation(n) == "Mul" and is_rescaling(n))
                factors = (torch_private.saved_tensor(each, "other") for each in scalings)
                known = [
                    float(factor) for factor in factors if factor is not None and factor.is_cpu
                ]
                return {"pieces": len(pieces), "own_piece": own[0], "multiplied_by": known}
    return {}
