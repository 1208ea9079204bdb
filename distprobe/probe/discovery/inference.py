"""Captures a script that only runs inference, with a step for each forward pass.

A training script may evaluate before it builds its optimizer, and cannot be told from such a script
until it ends. So the rows wait in memory, and no attempt is opened for them before that.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.discovery.adoption import Adoption, hooking_in_call, may_be_a_model
from distprobe.probe.hooks.modules import HookSet, ModuleHook, Wanted
from distprobe.probe.model.optimizers import Optimizers
from distprobe.probe.model.surroundings import ModuleRegistry
from distprobe.probe.output.held import HeldOutput
from distprobe.probe.patching import patch
from distprobe.probe.session import Session
from distprobe.probe.settings import Settings

FORWARD_PROBES = ("activations", "inputs", "params", "buffers", "reference")
MAX_ROWS = 20_000
_BY_HAND = "call distprobe.attach(model) and probe.step() in it"


class Inference:
    def __init__(
        self,
        settings: Callable[[], Settings],
        registry: ModuleRegistry,
        may_start: Callable[[], bool],
    ) -> None:
        self._settings, self._registry, self._may_start = settings, registry, may_start
        # The rows so far, or None if there are none to write.
        self.held: HeldOutput | None = None
        # Ends the sentence that says that the job built no optimizer, and nothing was captured.
        self.excuse = ", and called no model in eval mode or without gradients"
        self._adoption: Adoption | None = None
        self._exits = HookSet()
        self._hook: Any = register_module_forward_pre_hook(self._called)
        self._unpatch = patch(torch.autograd, "backward", self._backward)

    def stop(self) -> None:
        """Remove every hook, and keep the rows."""
        if self._hook is not None:
            self._hook.remove()
            self._unpatch()
        adoption, self._adoption, self._hook = self._adoption, None, None
        self._exits.renew({})
        if adoption is not None:
            adoption.session.errors.guarded("end the inference", adoption.session.close)(True)

    def discard(self) -> None:
        """The job trains after all."""
        self.stop()
        self.held = None

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # Its evaluations alone would pass for the whole job.
        self.excuse = f", yet ran a backward pass. If it updates its weights by hand, {_BY_HAND}"
        self.discard()
        return original(*args, **kwargs)

    def _called(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        if self._adoption is not None and module in self._adoption.known:
            return
        if not (module.training and torch.is_grad_enabled()) and may_be_a_model(module):
            if self._may_start() and (adoption := self._adoption or self._begin()) is not None:
                with hooking_in_call(module, args, sys._getframe()):
                    adoption.adopt(module, Optimizers())
                    adoption.session.errors.guarded("hook a model", self._hook_exits)(adoption)

    def _begin(self) -> Adoption | None:
        try:
            settings = self._settings()
            selections = tuple(s for s in settings.selections if s.probe in FORWARD_PROBES)
            if settings.keys.list_names or not selections:
                probes = ", ".join(FORWARD_PROBES)
                raise ConfigError(f"only {probes} apply to it, and list_names does not")
        except ConfigError as error:
            self.excuse = f", and its inference was passed over: {error}"
            self.stop()
            return None
        keys = replace(settings.keys, stop_on_nan=False, flight=0)
        settings = replace(settings, selections=selections, keys=keys)
        self.held = HeldOutput(settings)
        session = Session(settings, self.held, self._registry, discovering=True)
        self._adoption = Adoption(session, self._registry, checks_patterns=False)
        return self._adoption

    def _hook_exits(self, adoption: Adoption) -> None:
        session, hooks = adoption.session, Wanted()
        ended = session.errors.guarded("end a step", partial(self._pass_ended, session))
        for model in session.catalog.models.values():
            if (root := model.root) is not None:
                hooks[root, "exit"] = partial(ModuleHook, root, ended)
        self._exits.renew(hooks)

    def _pass_ended(self, session: Session, *_: Any) -> None:
        if self._adoption is None or not session.clock.running or session.forwards.in_a_pass:
            return
        session.end_by_hand()
        if session.output.recorder.n_rows >= MAX_ROWS:
            session.errors.warn(
                "inference",
                f"inference was captured up to step {session.output.record.last_step}, since its "
                f"rows wait in memory; select fewer, or {_BY_HAND}",
            )
            self.stop()


torch_private.never_compile_alone(Inference._called)
