"""Hooks on tensors, and the tensors that a module hook has found."""

import inspect
import itertools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Found
from distprobe.probe.model.wrappers import unwrap


def readable(found: Found) -> Found:
    """The tensors that have values. A lone one has the slot ''."""
    if torch_private.is_transformed():
        return []
    found = [(slot, tensor) for slot, tensor in found if not torch_private.is_fake(tensor)]
    return [("", found[0][1])] if len(found) == 1 else found


def argument_names(module: nn.Module | None, found: Found) -> Found:
    """`found` with the positions of arguments replaced by their names in `forward`."""
    if module is None:
        return found
    try:
        parameters = inspect.signature(unwrap(module).forward).parameters.values()
    except (TypeError, ValueError):
        return found
    positional = itertools.takewhile(lambda p: p.kind <= p.POSITIONAL_OR_KEYWORD, parameters)
    names = {str(position): parameter.name for position, parameter in enumerate(positional)}
    parts = ((slot.partition("."), tensor) for slot, tensor in found)
    return [(names.get(head, head) + dot + rest, tensor) for (head, dot, rest), tensor in parts]


class ParameterHook:
    """A hook on a parameter's gradient. It keeps no reference to the parameter.

    Even a weak one would make `torch.utils.swap_tensors` refuse it, which casts and loads rely on.
    """

    def __init__(self, parameter: Tensor, hook: Callable[[Any], None]) -> None:
        self._handle = parameter.register_hook(hook)

    @property
    def is_alone(self) -> bool:
        """Whether the parameter has no other hook on its gradient."""
        return len(self._handle.hooks_dict_ref() or ()) == 1

    def is_on(self, parameter: Tensor) -> bool:
        return torch_private.holds_hook(parameter, self._handle)

    def remove(self, parameter: Tensor | None) -> None:
        """`parameter` is what stands in the hooked one's place now, if anything."""
        ours = parameter is not None and self.is_on(parameter)
        self._handle.remove()
        if ours:
            torch_private.drop_empty_hooks(parameter)


def on_gradient(
    tensor: Tensor, callback: Callable[[Tensor], None], alone: bool = True
) -> list[RemovableHandle]:
    """Call back with the gradient of `tensor`'s present values, even if they change in place."""
    base = torch_private.view_base(tensor) if type(tensor) is Tensor else None
    # A part of a larger tensor may just be an output that nothing uses, such as a key cache.
    if base is None or base.grad_fn is None or not (alone or base.numel() == tensor.numel()):
        return [tensor.register_hook(lambda grad: None if grad is None else callback(grad))]
    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())
    base_stride, fired = base.stride(), False

    def on_view(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        if gradient is not None:
            callback(gradient)

    def on_base(gradient: Tensor | None) -> None:
        # Changing a view in place cuts its own node out of the graph, and the hook with it.
        nonlocal fired
        if not fired and gradient is not None:
            laid_out = gradient.new_empty_strided(gradient.shape, base_stride).copy_(gradient)
            callback(laid_out.as_strided(*geometry))
        fired = False

    return [tensor.register_hook(on_view), base.register_hook(on_base)]
