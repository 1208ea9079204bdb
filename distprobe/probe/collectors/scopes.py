"""`Probe.scope`: one module's inputs, outputs and their gradients, within a block."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, Found, ModuleHook, arguments, outputs
from distprobe.probe.hooks.tensors import argument_names, on_gradient, readable
from distprobe.probe.model.layouts import Layout, local_values
from distprobe.probe.model.wrappers import module_type
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Context


@dataclass(eq=False)
class _Scope:
    # Gradient hooks outlive the block, and must not keep the module alive.
    module: "weakref.ref[nn.Module]"
    module_type: str
    name: str
    keep: tuple[str, ...]
    calls: int = 0


class Scopes(Collector):
    """Module hooks go when their block ends. Tensor hooks stay for the backward of that step."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._open: list[ModuleHook] = []
        self._handles: list[RemovableHandle] = []
        self._guarded = partial(context.errors.guarded, "capture a scope")

    @contextmanager
    def open(self, module: nn.Module, name: str, tensors: bool) -> Iterator[None]:
        context = self.context
        taken = (context.catalog.names(kind) for kind in ("input", "activation", "activation_grad"))
        # Under a probe's own name, the merge would count the tensor twice.
        label = f"{name}@scope" if any(name in names for names in taken) else name
        scope = _Scope(
            weakref.ref(module), module_type(module), label, ("tensors",) if tensors else ()
        )
        before, after = (
            self._guarded(partial(self._saw, scope, k)) for k in ("input", "activation")
        )
        hooks = [
            ModuleHook(module, before, arguments, before=True),
            ModuleHook(module, after, outputs),
        ]
        self._open += hooks
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            self._open = [hook for hook in self._open if hook not in hooks]
        if not scope.calls:
            context.errors.warn(f"scope {name}", f"scope {name!r}: its module was never called")

    def _saw(self, scope: _Scope, kind: str, call: Call, found: Callable[[], Found]) -> None:
        context = self.context
        scope.calls += 1
        recomputed = torch_private.in_backward()
        if not (
            context.catalog.models and (recomputed or context.begin()) and context.clock.selected
        ):
            return
        tensors = readable(argument_names(scope.module(), found()) if kind == "input" else found())
        if not recomputed:
            context.rows.record(kind, [self._item(scope, *each) for each in tensors], scope.keep)
        if call.compiled and call.grad_enabled:
            context.errors.warn("compiled scope", "a scope in compiled code records no gradients")
        for slot, tensor in tensors:
            if tensor.requires_grad:
                callback = self._guarded(partial(self._gradient, scope, f"{kind}_grad", slot))
                self._handles += on_gradient(tensor, callback, alone=len(tensors) == 1)

    def _item(self, scope: _Scope, slot: str, tensor: Tensor) -> Item:
        model = self.context.catalog.first
        layout = Layout() if model is None else model.batch_layout(tensor)
        return Item(scope.name, local_values(tensor), layout, slot, scope.module_type)

    def _gradient(self, scope: _Scope, kind: str, slot: str, gradient: Tensor) -> None:
        item = self._item(scope, slot, gradient)._replace(scale=self.context.clock.loss_scale)
        self.context.rows.record(kind, [item], scope.keep)

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def close(self) -> None:
        self.end()
        for hook in self._open:
            hook.remove()


def check_scope(module: Any, name: Any, tensors: Any) -> None:
    """Refuse wrong arguments to `Probe.scope`."""
    if not isinstance(module, nn.Module):
        raise ConfigError(f"scope takes a torch.nn.Module first, not a {type(module).__name__}")
    if isinstance(module, torch.jit.ScriptModule):
        raise ConfigError("scope cannot watch a TorchScript module, which takes no hooks")
    if not (isinstance(name, str) and name):
        raise ConfigError(f"scope takes a name for its rows second, as text, not {name!r}")
    if not isinstance(tensors, bool):
        raise ConfigError(f"scope's tensors is {tensors!r}; it takes True or False")
