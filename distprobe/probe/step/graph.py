"""Reads the autograd graph under a loss, without running or changing any of it."""

import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from distprobe.probe import torch_private

Node = Any
_LAYERS = re.compile(r"Addmm|Mm|Bmm|Baddbmm|Linear|Conv|Embedding|Native\w+Norm|Compiled|Scaled")
# These only move or cast values.
_MOVES = frozenset(
    {"View", "UnsafeView", "ReshapeAlias", "Clone", "ToCopy", "Alias", "Squeeze", "Unsqueeze"}
    | {"Transpose", "T", "Permute", "Slice", "Select", "Index", "Expand", "_DDPSink"}
)


@cache
def _short(name: str) -> str:
    return re.sub(r"Backward\d*$", "", name.rpartition(":")[2])


def operation(node: Node) -> str:
    """`Softmax` for a SoftmaxBackward0, and nothing for None, which stands for a constant."""
    return "" if node is None else _short(node.name())


def operands(node: Node) -> list[Node]:
    return [following for following, _ in node.next_functions]


def walk(root: Node, ends: Callable[[str], object] = lambda name: False) -> Iterator[Node]:
    """Each node under `root`, the nearest first, but for those under an operation that `ends`."""
    seen, waiting = {None, root}, deque([] if root is None else [root])
    while waiting:
        yield (node := waiting.popleft())
        if not ends(operation(node)):
            waiting += (fresh := [n for n in dict.fromkeys(operands(node)) if n not in seen])
            seen.update(fresh)


def is_layer(name: str) -> bool:
    """Whether what lies under this operation is the model, and no longer its objective."""
    return _LAYERS.match(name) is not None


def source(node: Node, position: int = 0) -> Node:
    """The node that computed this operand of `node`, through views and casts."""
    found, output = node.next_functions[position]
    while operation(found) in _MOVES:
        edges = found.next_functions
        found, output = edges[output if output < len(edges) else 0]
    return found


def is_rescaling(node: Node) -> bool:
    """Whether `node` multiplies or divides its first operand by a constant number."""
    if operation(node) not in ("Mul", "Div") or any(operands(node)[1:]):
        return False
    factor = torch_private.saved_tensor(node, "other")
    return len(operands(node)) == 1 or (factor is not None and factor.numel() == 1)
