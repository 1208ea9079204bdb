"""Keeps TransformerEncoderLayer on its fused inference path, which it leaves if it sees a hook.

That path rounds differently, so leaving it would change a frozen encoder's outputs.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import HookSet, ModuleHook
from distprobe.probe.step.collector import Collector

if TYPE_CHECKING:
    from distprobe.probe.session import Session


class FastPath(Collector):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._hooks = HookSet()
        self._restore: dict[nn.Module, Callable[[], None]] = {}

    def plan(self) -> None:
        roots = [model.root for model in self.session.catalog.models]
        layers = [
            m for r in roots for m in r.modules() if isinstance(m, nn.TransformerEncoderLayer)
        ]
        hooks: dict[Any, Callable[[], ModuleHook]] = {}
        if any(map(torch_private.has_own_hooks, layers)):
            for layer in layers:
                hook = partial(ModuleHook, layer, eager_only=True)
                hooks[layer] = partial(hook, partial(self._enter, layer), before=True)
                hooks[layer, "exit"] = partial(hook, partial(self._exit, layer), always=True)
        self._hooks.renew(hooks)

    def _enter(self, layer: nn.Module, *_: Any) -> None:
        if not layer.training and layer not in self._restore:
            self._restore[layer] = torch_private.hide_from_fast_path(layer)

    def _exit(self, layer: nn.Module, *_: Any) -> None:
        if restore := self._restore.pop(layer, None):
            restore()

    def close(self) -> None:
        for layer in list(self._restore):
            self._exit(layer)
        self._hooks.renew({})
