"""`Probe.scope`: one module's inputs, outputs and their gradients, within a block."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.collectors.activations import on_gradient
from distprobe.probe.hooks.modules import Call, Found, ModuleHook, arguments, outputs
from distprobe.probe.model.inspection import module_type
from distprobe.probe.model.layouts import local_values
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector
from distprobe.probe.step.forwards import argument_names, batch_layout, readable

if TYPE_CHECKING:
    from distprobe.probe.session import Session


@dataclass(eq=False)
class _Scope:
    module: nn.Module
    name: str
    keep: tuple[str, ...]
    calls: int = 0


class Scopes(Collector):
    """Module hooks go when their block ends. Tensor hooks stay for the backward of that step."""

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._open: list[ModuleHook] = []
        self._handles: list[RemovableHandle] = []
        self._guarded = partial(session.errors.guarded, "capture a scope")

    @contextmanager
    def open(self, module: nn.Module, name: str, tensors: bool) -> Iterator[None]:
        session = self.session
        taken = (session.catalog.names(kind) for kind in ("input", "activation", "activation_grad"))
        # Under a probe's own name, the merge would count the tensor twice.
        label = f"{name}@scope" if any(name in names for names in taken) else name
        scope = _Scope(module, label, ("tensors",) if tensors else ())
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
            session.errors.warn(f"scope {name}", f"scope {name!r}: its module was never called")

    def _saw(self, scope: _Scope, kind: str, call: Call, found: Callable[[], Found]) -> None:
        session = self.session
        scope.calls += 1
        recomputed = torch_private.in_backward()
        if not (session.catalog.models and (recomputed or session.begin()) and session.selected):
            return
        tensors = readable(argument_names(scope.module, found()) if kind == "input" else found())
        if not recomputed:
            session.record(kind, [self._item(scope, *each) for each in tensors], scope.keep)
        if call.compiled and call.grad_enabled:
            session.errors.warn("compiled scope", "a scope in compiled code records no gradients")
        for slot, tensor in tensors:
            if tensor.requires_grad:
                callback = self._guarded(partial(self._gradient, scope, f"{kind}_grad", slot))
                self._handles += on_gradient(tensor, callback, alone=len(tensors) == 1)

    def _item(self, scope: _Scope, slot: str, tensor: Tensor) -> Item:
        layout = batch_layout(tensor, self.session.catalog.models[0])
        return Item(scope.name, local_values(tensor), layout, slot, module_type(scope.module))

    def _gradient(self, scope: _Scope, kind: str, slot: str, gradient: Tensor) -> None:
        item = self._item(scope, slot, gradient)._replace(scale=self.session.loss_scale)
        self.session.record(kind, [item], scope.keep)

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
    if not (isinstance(name, str) and name):
        raise ConfigError(f"scope takes a name for its rows second, as text, not {name!r}")
    if not isinstance(tensors, bool):
        raise ConfigError(f"scope's tensors is {tensors!r}; it takes True or False")
