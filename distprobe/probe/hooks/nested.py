"""The tensors inside a module's arguments or output. torch.compile can trace all of this."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

MAX_DEPTH = 8


def _members(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, tuple) and hasattr(type(value), "_fields"):
        return list(zip(type(value)._fields, value, strict=True))  # type: ignore[attr-defined]
    if isinstance(value, (tuple, list)):
        return list(enumerate(value))
    if hasattr(type(value), "__dataclass_fields__"):
        return [(key, getattr(value, key, None)) for key in type(value).__dataclass_fields__]
    return []


def tensors_in(value: Any, path: str = "", depth: int = 0) -> list[tuple[str, Tensor]]:
    """Each tensor in `value` with its path there, such as `logits` or `1.0`."""
    if isinstance(value, Tensor):
        return [(path, value)]
    found = []
    if depth < MAX_DEPTH:
        for key, member in _members(value):
            found += tensors_in(member, f"{path}.{key}" if path else f"{key}", depth + 1)
    return found


def replace_tensors(value: Any, replace: Callable[[str, Tensor], Tensor], path: str = "") -> Any:
    """`value` with `replace(path, tensor)` for each tensor. Other than tuples, it is changed."""
    if isinstance(value, Tensor):
        return replace(path, value)
    if not tensors_in(value):
        return value
    members = [
        (key, replace_tensors(member, replace, f"{path}.{key}" if path else f"{key}"))
        for key, member in _members(value)
    ]
    if isinstance(value, (tuple, list)):
        items = [member for _, member in members]
        return type(value)(*items) if hasattr(type(value), "_fields") else type(value)(items)
    for key, member in members:
        if isinstance(value, dict):
            value[key] = member
        else:
            setattr(value, key, member)
    return value
