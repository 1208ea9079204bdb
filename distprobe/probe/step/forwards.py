"""Follows each model's forward passes, and tells training from evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch

from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.hooks.modules import (
    Call,
    Found,
    HookSet,
    ModuleHook,
    Wanted,
    arguments,
    nothing,
)
from distprobe.probe.hooks.tensors import argument_names
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.wrappers import called_children
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock

# How many children are watched in case the job calls them, and not the model itself.
_MAX_ENTRIES = 16


class PassListener(Protocol):
    def training_pass(self, key: str) -> bool:
        """A model runs as part of a step. Returns whether a step is running now."""

    def computes_in(self, dtype: torch.dtype | None) -> None: ...
    def inputs(self, model: Model, found: Found) -> None: ...


class ForwardTracker:
    """Starts a step at its first training pass. Models are named by their keys in the catalog."""

    def __init__(
        self, catalog: Catalog, clock: Clock, errors: ErrorReporter, listener: PassListener
    ) -> None:
        self._catalog, self._clock, self._errors = catalog, clock, errors
        self._listener = listener
        self._hooks = HookSet()
        # For each model whose forward is running, whether that pass is part of a step.
        self._running: dict[str, bool] = {}
        self._seen_with_grad: set[str] = set()
        # The models that have ever trained in training mode.
        self._seen_training: set[str] = set()
        # In this step: the models with a training pass, and those with a pass that only eval
        # mode marked as an evaluation.
        self._passed: set[str] = set()
        self._doubted: set[str] = set()
        # The models whose inputs a trainer reports, since it may never call the model itself.
        self.fed_by_trainer: set[str] = set()

    def plan(self) -> None:
        """Hook the catalog's models."""
        planned = self._catalog.planned
        hooks: Wanted = {}
        inputs = arguments if "input" in planned else nothing
        guarded = partial(self._errors.guarded, "follow a forward pass")
        # Backward and the optimizer show where a step is too, so compiled code is left alone
        # unless something in it is to be read.
        untraced = {selection.target for selection in planned.values()} <= {"parameter", "step"}
        untraced = untraced and "pulse" not in planned
        self._running = {k: v for k, v in self._running.items() if k in self._catalog.models}
        for key, model in self._catalog.models.items():
            if (root := model.root) is None:
                continue
            enter, leave = guarded(partial(self._enter, key)), guarded(partial(self._exit, key))
            hook = partial(ModuleHook, root, eager_only=untraced)
            hooks[root, (key, inputs, untraced)] = partial(hook, enter, inputs, before=True)
            hooks[root, (key, untraced, "exit")] = partial(hook, leave, always=True)
            blocks = {model.modules.get(name) for name in model.blocks}
            children = [child for _, child in called_children("", root)]
            # A hook on some blocks alone would keep compiled blocks from sharing their graph.
            entries = [child for child in children if child not in blocks] or children
            listener = guarded(partial(self._enter_child, key))
            for child in entries[:_MAX_ENTRIES]:
                if not torch_private.is_compiled(child):
                    hooks[child, key] = partial(
                        ModuleHook, child, listener, before=True, eager_only=True
                    )
        self._hooks.renew(hooks)

    @property
    def under_way(self) -> bool:
        """Whether every model's forward is running, so that no module's call can tell more."""
        return len(self._running) >= len(self._catalog.models) - len(self._catalog.resting)

    @property
    def in_a_pass(self) -> bool:
        """Whether some model's forward is running."""
        return bool(self._running)

    def in_step(self, key: str, call: Call) -> bool:
        """Whether a module call in this model is part of a step, which is then running."""
        if torch_private.in_backward():
            return False
        training = self._running.get(key)
        if training is None:
            self._catalog.forget_dropped()
            training = self._is_training(key, call) and self._listener.training_pass(key)
        if training and call.autocast is not None:
            self._listener.computes_in(call.autocast)
        return training

    def _is_training(self, key: str, call: Call) -> bool:
        catalog = self._catalog
        if (model := catalog.models.get(key)) is None:
            return False
        trained = catalog.trained - (catalog.resting - {key})
        if trained and key not in trained:
            # A frozen model is evaluating when the trained ones are, if they ever leave eval mode.
            if any(catalog.models[other].training for other in trained):
                return True
            if trained & self._seen_training:
                return False
            return call.grad_enabled or bool(trained & self._seen_with_grad)
        checkpointed = model.training and not call.compiled and torch_private.in_autograd_function()
        if not (call.grad_enabled or checkpointed):
            return not trained and (bool(catalog.optimizers) or key not in self._seen_with_grad)
        if not self._clock.n_ended:
            catalog.refresh()
        if model.training:
            self._seen_training.add(key)
        elif key in self._seen_training and key in catalog.trained:
            self._doubted.add(key)
            return False
        self._seen_with_grad.add(key)
        self._passed.add(key)
        return True

    def step_ended(self) -> None:
        """A model that stepped with no pass but those in eval mode now trains in that mode."""
        for key in self._doubted - self._passed:
            self._seen_training.discard(key)
            if self._clock.kinds & {"input", "activation", "activation_grad"}:
                self._errors.warn(
                    "eval mode",
                    f"the model began to train in eval mode at step {self._clock.step.number}, "
                    "whose forwards were not captured",
                )
        self._doubted, self._passed = set(), set()

    def _enter(self, key: str, call: Call, found: Callable[[], Found]) -> None:
        if torch_private.in_backward():
            return
        self._running.pop(key, None)
        training = self._running[key] = self.in_step(key, call)
        if training and "input" in self._clock.kinds and key not in self.fed_by_trainer:
            model = self._catalog.models[key]
            self._listener.inputs(model, argument_names(model.root, found()))

    def _enter_child(self, key: str, call: Call, found: Any) -> None:
        self.in_step(key, call)

    def _exit(self, key: str, call: Call, found: Any) -> None:
        if not torch_private.in_backward():
            self._running.pop(key, None)

    def close(self) -> None:
        self._hooks.renew({})
