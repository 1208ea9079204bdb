"""Module hooks that stay first or last among the job's own, and that compiled code leaves out."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from distprobe.probe import torch_private


class OrderedHook:
    """A forward hook or pre-hook that stays first or last among the hooks of `module`.

    It calls `listener(module, args, kwargs)` before forward, or `listener(module, args, output)`
    after it.
    """

    def __init__(
        self,
        module: nn.Module,
        listener: Callable[..., None],
        armed: Callable[[], bool],
        *,
        before: bool,
        first: bool,
    ) -> None:
        self._module = weakref.ref(module)
        self._listener, self._armed, self._first = listener, armed, first
        if before:
            self._handle = module.register_forward_pre_hook(self, with_kwargs=True, prepend=first)
        else:
            self._handle = module.register_forward_hook(self, prepend=first, always_call=not first)
        self.registration = torch_private.HiddenHook(module, self._handle)

    def keep_place(self) -> None:
        """Move past any hooks that the job has added since."""
        hooks = self._handle.hooks_dict_ref()
        if hooks and next(iter(hooks) if self._first else reversed(hooks)) != self._handle.id:
            hooks.move_to_end(self._handle.id, last=not self._first)

    def remove(self) -> None:
        self.registration.remove()

    def __call__(self, module: nn.Module, args: Any, value: Any = None) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        # DataParallel's replicas share their original's hooks.
        if self._armed() and module is self._module() and not torch_private.is_tracing():
            self._listener(module, args, value)


torch_private.never_compile_alone(OrderedHook.__call__)
