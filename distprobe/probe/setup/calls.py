"""Watches every module's call for a couple of steps, in a job that has compiled nothing."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

from distprobe.probe import torch_private
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.wrappers import module_type
from distprobe.probe.output.recorder import quietly
from distprobe.probe.patching import patch
from distprobe.probe.setup import state
from distprobe.probe.setup.facts import Fact
from distprobe.probe.setup.idle import Offered, Teachers
from distprobe.probe.setup.recomputation import Recomputation

Guard = Callable[[Callable[..., None]], Callable[..., None]]
_MOST_NORMS = 4
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Calls:
    """One step's calls. The hook is global, so that no module and no fast path sees it."""

    def __init__(self, models: Iterable[Model], guarded: Guard) -> None:
        self._names = {
            id(part): name or model.name
            for model in models
            for name, part in (*model.modules.items(), (model.key, model.inner))
        }
        self.teachers, self._recomputation, self._offered = Teachers(), Recomputation(), Offered()
        self._spectral: dict[str, Fact] = {}
        self._applied = guarded(self._offered.attached)
        self._installed, self._watching = ExitStack(), ExitStack()
        self._installed.callback(register_module_forward_hook(guarded(self._returned)).remove)
        self._installed.callback(patch(torch_private.function_base(), "apply", self._apply))
        # Compiled code would guard on the hook, and be compiled again once it is gone.
        self._watching.callback(torch_private.on_compile_start(self._uninstall))

    def _uninstall(self, *_: Any) -> None:
        self._installed.close()

    def _apply(self, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._applied(function, args)
        return original(function, *args, **kwargs)

    def _returned(self, module: nn.Module, args: Any, output: Any) -> None:
        if torch_private.is_tracing():
            return
        found = [(slot, x) for slot, x in tensors_in(output) if torch_private.is_plain(x)]
        name = self._names.get(id(module))
        values = next((x for _, x in found if x.ndim and x.numel() and x.dtype in _FLOATS), None)
        if values is not None and name is not None:
            self._recomputation.saw(name, module, values)
        if torch_private.in_backward():
            return
        name = name or module_type(module)
        self._offered.by_module(name, module, found)
        with quietly():
            if values is not None:
                self.teachers.saw(module, values)
            if len(self._spectral) < _MOST_NORMS and not module.training:
                if (fit := state.spectral_fit(module)) is not None:
                    self._spectral[name] = {"name": name, "fit": fit}

    def backward_ended(self) -> None:
        self._recomputation.backward_ended()
        self._offered.backward_ended()

    def close(self) -> None:
        self._uninstall()
        self._watching.close()

    def facts(self) -> Iterator[tuple[str, Fact | None]]:
        yield "unused", self._offered.fact()
        yield "recomputed", self._recomputation.fact()
        yield from (("spectral", fact) for fact in self._spectral.values())
