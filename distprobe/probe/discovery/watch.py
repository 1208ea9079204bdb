"""Finds a job's models and optimizers as it uses them, for a script that never calls `attach`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.discovery.adoption import (
    COMPILE_WARNING,
    Adoption,
    hooking_in_call,
    may_be_a_model,
)
from distprobe.probe.discovery.inference import Inference
from distprobe.probe.model.optimizers import Optimizers
from distprobe.probe.model.surroundings import ModuleRegistry
from distprobe.probe.patching import patch
from distprobe.probe.session import Session
from distprobe.probe.settings import Settings


class Discovery:
    """Watches every module call from the time that an optimizer is built until a step has ended.

    Until the first optimizer, `inference` captures the job in case it never builds one.
    """

    def __init__(
        self,
        start: Callable[[], Session],
        registry: ModuleRegistry,
        may_start: Callable[[], bool],
        settings: Callable[[], Settings],
    ) -> None:
        self._start, self._registry, self._may_start = start, registry, may_start
        warnings.filterwarnings("ignore", COMPILE_WARNING)
        self.inference = Inference(settings, registry, may_start)
        self._adoption: Adoption | None = None
        self._optimizers = Optimizers()
        self._hook: Any = None
        self._forget_compile: Callable[[], None] | None = None
        # How many steps had ended when the job last built an optimizer.
        self._n_ended = 0
        # Every optimizer's constructor calls this, and torch has no hook for a new optimizer.
        self._unpatch = patch(Optimizer, "add_param_group", self._group_added)

    def explain_silence(self) -> str | None:
        """Why no trained model was hooked, if none was."""
        if self._adoption and self._adoption.keys:
            return None
        if self._hook is None:
            return f"nothing was captured: the job built no torch optimizer{self.inference.excuse}"
        return "nothing was captured: the script called no torch.nn.Module with parameters"

    def close(self) -> None:
        self._unpatch()
        self._stop_watching()
        self.inference.stop()

    def trainer_trains(self, model: nn.Module) -> None:
        if self._adoption is None or model not in self._adoption.known:
            self._adopt(model)

    def optimizer_steps(self, optimizer: Any) -> None:
        """The model that it trains has been called by now, and so is known."""

    def _group_added(
        self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self.inference.discard()
        self._optimizers.add(optimizer)
        self._n_ended = self._adoption.session.clock.n_ended if self._adoption else 0
        if self._forget_compile is None:
            warnings.filterwarnings("ignore", COMPILE_WARNING)
            self._hook = register_module_forward_pre_hook(self._called)
            self._forget_compile = torch_private.on_compile_start(self._compiling)

    def _stop_watching(self) -> None:
        if self._forget_compile is not None:
            self._hook.remove()
            self._forget_compile()
            self._forget_compile = None

    def _called(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        adoption = self._adoption
        if adoption is not None and module in adoption.known:
            settled = adoption.session.clock.n_ended > self._n_ended and not adoption.awaited
            # Compiled code guards on the global hooks, so removing ours would recompile it.
            if settled and not torch_private.has_compiled():
                self._stop_watching()
        elif may_be_a_model(module):
            with hooking_in_call(module, args, sys._getframe()):
                self._adopt(module)

    def _compiling(self, *details: Any) -> None:
        """A model that is called only from compiled code must be hooked before it is traced."""
        if self._adoption is None or not self._adoption.keys or self._adoption.awaited:
            self._adopt(None)

    def _adopt(self, called: nn.Module | None) -> None:
        if not self._may_start():
            self._stop_watching()
            return
        self.inference.discard()
        if self._adoption is None:
            self._adoption = Adoption(self._start(), self._registry, checks_patterns=True)
        try:
            self._adoption.adopt(called, self._optimizers)
        except ConfigError:
            self._stop_watching()
            raise


torch_private.never_compile_alone(Discovery._called)
