"""Follows each model's forward passes, and tells training from evaluation."""

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.collectors.stop_on_nan import random_state
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, arguments, nothing
from distprobe.probe.hooks.nested import loss_in
from distprobe.probe.model.inspection import Model, called_children, module_type, unwrap
from distprobe.probe.model.layouts import Layout, dtensor_layout, is_dtensor, local_values
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector

if TYPE_CHECKING:
    from distprobe.probe.session import Session

# Children that are watched in case the job calls them, and not the model itself.
_MAX_ENTRIES = 16


def batch_layout(tensor: Tensor, model: Model) -> Layout:
    """The layout of a tensor that depends on the batch. Each data-parallel rank has its own."""
    if is_dtensor(tensor) and tensor.device_mesh.size() == model.topology.size:  # type: ignore[attr-defined]
        return dtensor_layout(tensor, model.topology.local)
    return model.topology.local


def readable(found: Found) -> Found:
    """The tensors that have values. A lone one has the slot ''."""
    if torch_private.is_transformed():
        return []
    found = [(slot, tensor) for slot, tensor in found if not torch_private.is_fake(tensor)]
    return [("", found[0][1])] if len(found) == 1 else found


def argument_names(module: nn.Module, found: Found) -> Found:
    """`found` with the positions of arguments replaced by their names in `forward`."""
    try:
        parameters = inspect.signature(unwrap(module).forward).parameters.values()
    except (TypeError, ValueError):
        return found
    positional = itertools.takewhile(lambda p: p.kind <= p.POSITIONAL_OR_KEYWORD, parameters)
    names = {str(position): parameter.name for position, parameter in enumerate(positional)}
    parts = ((slot.partition("."), tensor) for slot, tensor in found)
    return [(names.get(head, head) + dot + rest, tensor) for (head, dot, rest), tensor in parts]


def _loss(args: Any, output: Any) -> Found:
    loss = loss_in(output)
    return [] if loss is None else [("", loss)]


class ForwardTracker(Collector):
    """Starts a step at its first training forward. Records inputs, and losses if asked to."""

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._hooks = HookSet()
        # For each model whose forward is running, whether that pass is part of a step.
        self._running: dict[int, bool] = {}
        self._seen_with_grad: set[int] = set()
        # The models that have trained in training mode, those that have had a training pass in
        # this step, and those with a pass that only eval mode marked as an evaluation.
        self._seen_training: set[int] = set()
        self._passed: set[int] = set()
        self._doubted: set[int] = set()
        self.trainer_gives_inputs = False

    def plan(self) -> None:
        session = self.session
        hooks: dict[Any, Callable[[], ModuleHook]] = {}
        inputs = arguments if "input" in session.catalog.planned else nothing
        loss = _loss if session.logs_losses and session.catalog.planned else nothing
        guarded = partial(session.errors.guarded, "follow a forward pass")
        # Backward and the optimizer show where a step is too, so compiled code is left alone
        # unless something in it is to be read.
        targets = {selection.target for selection in session.catalog.planned.values()}
        untraced = loss is nothing and targets <= {"parameter"}
        for index, model in enumerate(session.catalog.models):
            root = model.root
            enter, leave = guarded(partial(self._enter, index)), guarded(partial(self._exit, index))
            hook = partial(ModuleHook, root, eager_only=untraced)
            hooks[root, index, inputs, untraced] = partial(hook, enter, inputs, before=True)
            hooks[root, index, loss, untraced, "exit"] = partial(hook, leave, loss, always=True)
            blocks = {model.modules[name] for name in model.blocks}
            children = [child for _, child in called_children("", root)]
            # A hook on some blocks alone would keep compiled blocks from sharing their graph.
            entries = [child for child in children if child not in blocks] or children
            listener = guarded(partial(self._enter_child, index))
            for child in entries[:_MAX_ENTRIES]:
                if not torch_private.is_compiled(child):
                    hooks[child, index] = partial(
                        ModuleHook, child, listener, before=True, eager_only=True
                    )
        self._hooks.renew(hooks)

    @property
    def under_way(self) -> bool:
        """Whether every model's forward is running, so that no module's call can tell more."""
        return len(self._running) == len(self.session.catalog.models)

    def in_step(self, index: int, call: Call) -> bool:
        """Whether a module call of this model is part of a step, which is then under way."""
        if torch_private.in_backward():
            return False
        training = self._running.get(index)
        if training is None:
            training = self._is_training(index, call) and self.session.begin()
        if training and call.autocast is not None:
            self.session.computes_in(call.autocast)
        return training

    def _is_training(self, index: int, call: Call) -> bool:
        session = self.session
        root = session.catalog.models[index].root
        checkpointed = root.training and not call.compiled and torch_private.in_autograd_function()
        if session.catalog.trained and index not in session.catalog.trained:
            # A frozen model is evaluating when the trained ones are, if they ever leave eval mode.
            known = session.catalog.trained & self._seen_training
            if any(session.catalog.models[n].root.training for n in session.catalog.trained):
                return True
            return not known and bool(
                call.grad_enabled or session.catalog.trained & self._seen_with_grad
            )
        if call.grad_enabled or checkpointed:
            if not session.clock.has_ended:
                session.catalog.resurvey()
                if (
                    session.catalog.models[index].stage is not None
                    and torch_private.in_shape_inference()
                ):
                    return False
            if root.training:
                self._seen_training.add(index)
            elif index in self._seen_training and index in session.catalog.trained:
                self._doubted.add(index)
                return False
            self._seen_with_grad.add(index)
            self._passed.add(index)
            return True
        return not session.catalog.trained and (
            bool(session.catalog.optimizers) or index not in self._seen_with_grad
        )

    def step_finished(self) -> None:
        """A model that stepped with no pass but those in eval mode now trains in that mode."""
        for index in self._doubted - self._passed:
            self._seen_training.discard(index)
            if self.session.kinds & {"input", "activation", "activation_grad"}:
                self.session.errors.warn(
                    "eval mode",
                    f"the model began to train in eval mode at step "
                    f"{self.session.current_step().number}, whose forwards were not captured",
                )
        self._doubted, self._passed = set(), set()

    def _enter(self, index: int, call: Call, found: Callable[[], Found]) -> None:
        if torch_private.in_backward():
            return
        session = self.session
        self._running.pop(index, None)
        session.watch.forward_began()
        training = self._running[index] = self.in_step(index, call)
        if training and "input" in session.kinds and not self.trainer_gives_inputs:
            self.record_inputs(argument_names(session.catalog.models[index].root, found()), index)

    def record_inputs(self, found: Found, index: int = 0) -> None:
        session = self.session
        model = session.catalog.models[index]
        kind = module_type(model.root)
        items = [
            Item(model.name, local_values(tensor), batch_layout(tensor, model), slot, kind)
            for slot, tensor in readable(found)
        ]
        session.record("input", items)
        if session.settings.flight.steps:
            states = [
                Item(model.name, v, model.topology.local, k) for k, v in random_state().items()
            ]
            session.output.recorder.keep(session.current_step(), "random_state", states)

    def _enter_child(self, index: int, call: Call, found: Any) -> None:
        self.in_step(index, call)

    def _exit(self, index: int, call: Call, found: Callable[[], Found]) -> None:
        session = self.session
        if not torch_private.in_backward() and self._running.pop(index, False) and session.kinds:
            for _, loss in readable(found()) if session.logs_losses else ():
                if index in session.catalog.trained:
                    self.log_loss(loss, index if len(session.catalog.trained) > 1 else None)

    def log_loss(self, loss: Tensor, index: int | None = None) -> None:
        """Log a loss that the job did not ask for, so on captured steps only."""
        session = self.session
        if session.kinds and not session.settings.keys.log_backward:
            model = session.catalog.models[index or 0]
            name = "loss" if index is None else f"{model.name}.loss"
            session.record("logged", [Item(name, local_values(loss), model.topology.local)])

    def close(self) -> None:
        self._hooks.renew({})
