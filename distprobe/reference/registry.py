"""The references that users give for their own modules."""

import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from distprobe.format.errors import ConfigError, DistprobeWarning

_registered: dict[type[nn.Module], Callable[..., Any]] = {}


def register_reference(module_class: type[nn.Module], fn: Callable[..., Any]) -> None:
    """Have the `reference` probe judge modules of this class against `fn(module, *inputs)`.

    `fn` gets float64 copies of the module and of its arguments, keywords included, and returns
    what `forward` should. Written in plain torch, it gives the right gradients as well.
    """
    if not (isinstance(module_class, type) and issubclass(module_class, nn.Module)):
        found = getattr(module_class, "__name__", f"an instance of {type(module_class).__name__}")
        raise ConfigError(f"register_reference takes a subclass of torch.nn.Module, not {found}")
    if not callable(fn):
        raise ConfigError(
            f"the reference for {module_class.__name__} is a {type(fn).__name__}; "
            "give a function fn(module, *inputs)"
        )
    if module_class in _registered:
        message = f"{module_class.__name__} already has a reference; the new one replaces it"
        warnings.warn(message, DistprobeWarning, stacklevel=2)
    _registered[module_class] = fn


def registered_for(module_class: type[nn.Module]) -> Callable[..., Any] | None:
    """The reference of this class, or of a base whose `forward` it has kept."""
    for base in module_class.__mro__:
        if base in _registered and base.forward is module_class.forward:
            return _registered[base]
    return None
