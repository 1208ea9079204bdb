"""Keeps TransformerEncoderLayer on its fused inference path, which it leaves if it sees a hook.

That path rounds differently, so leaving it would change a frozen encoder's outputs.
"""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import HookSet, ModuleHook, Wanted
from distprobe.probe.step.collector import Collector, Context


class FastPath(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks = HookSet()
        # For each layer that is running, by its id, how to show its hooks again.
        self._restore: dict[int, Callable[[], None]] = {}

    def plan(self) -> None:
        roots = [
            root
            for model in self.context.catalog.models.values()
            if (root := model.root) is not None
        ]
        layers = [
            m for r in roots for m in r.modules() if isinstance(m, nn.TransformerEncoderLayer)
        ]
        hooks: Wanted = {}
        if any(map(torch_private.has_own_hooks, layers)):
            for layer in layers:
                hook = partial(ModuleHook, layer, eager_only=True)
                enter, leave = (
                    partial(self._enter, weakref.ref(layer)),
                    partial(self._exit, id(layer)),
                )
                hooks[layer, "enter"] = partial(hook, enter, before=True)
                hooks[layer, "exit"] = partial(hook, leave, always=True)
        self._hooks.renew(hooks)

    def _enter(self, reference: "weakref.ref[nn.Module]", *_: Any) -> None:
        layer = reference()
        if layer is not None and not layer.training and id(layer) not in self._restore:
            self._restore[id(layer)] = torch_private.hide_from_fast_path(layer)

    def _exit(self, layer_id: int, *_: Any) -> None:
        if restore := self._restore.pop(layer_id, None):
            restore()

    def close(self) -> None:
        for layer_id in list(self._restore):
            self._exit(layer_id)
        self._hooks.renew({})
