"""The default adapter: torch's own backward pass, optimizers and GradScaler."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from distprobe.probe import torch_private
from distprobe.probe.model.optimizers import innermost
from distprobe.probe.output.recorder import quietly
from distprobe.probe.step.events import TrainerEvents
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching


def _scaler_classes(kind: type[GradScaler] = GradScaler) -> Iterator[type]:
    yield kind
    for subclass in kind.__subclasses__():
        yield from _scaler_classes(subclass)


def _listed(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple) else [value]


class PlainTorch(Adapter):
    """Reports each step once, however many optimizers wrap each other.

    A step that GradScaler skips is reported too.
    """

    name = "torch"

    def __init__(self, events: TrainerEvents, rank: int) -> None:
        super().__init__(events, rank)
        # How many calls of `Optimizer.step` are on the stack, and how many there have been.
        self._depth = self._n_steps = 0
        self._in_closure = self._in_backward = False
        # The outermost optimizer that is stepping, if it is one of the probe's.
        self._counted: Any = None
        # Whether its gradients have been reported. Later passes are then LBFGS's line search.
        self._reported = False
        self._scaler: Callable[[], Any] = lambda: None
        self._given_to_scaler: Callable[[], Any] = lambda: None
        # What a GradScaler last returned, and the loss that it was given.
        self._last_scaled: tuple[Callable[[], Any], Tensor | None] = (lambda: None, None)
        self._gradients_ready = events.guarded("follow the optimizer", self._report_gradients)
        for register, hook in (
            (register_optimizer_step_pre_hook, self._before),
            (register_optimizer_step_post_hook, self._after),
        ):
            handle = register(torch.compiler.disable(events.guarded("follow the optimizer", hook)))
            self.installed.callback(handle.remove)

    def watchers(self) -> Mapping[Target, Watcher]:
        watchers: dict[Target, Watcher] = {
            # No hook is given the tensor that a backward pass starts from.
            (torch.autograd, "backward"): self._backward,
            (Optimizer, "zero_grad"): self._optimizer_cleared,
            (nn.Module, "zero_grad"): self._module_cleared,
        }
        # GradScaler has no hooks, and on an overflow it never calls the optimizer.
        for kind in _scaler_classes():
            for name, watcher in (("scale", self._scale), ("step", self._scaler_step)):
                if name in vars(kind):
                    watchers[kind, name] = watcher
        return watchers

    # Backward

    def _backward(
        self, tensors: Any, grad_tensors: Any = None, *_: Any, inputs: Any = None, **__: Any
    ) -> Watching:
        # Reentrant checkpointing nests backward passes, and a tensor subclass repeats the call.
        if self._in_backward or torch_private.in_backward():
            return
        if not self._in_closure:
            # No optimizer is stepping now, even if an exception cut the last one short.
            self._depth, self._counted, self._reported = 0, None, False
        if not self._reported and all(given is None for given in _listed(grad_tensors)):
            for loss in _listed(tensors):
                if isinstance(loss, Tensor) and loss.numel() == 1:
                    self._report_loss(loss, None if inputs is None else _listed(inputs))
        self._in_backward = True
        try:
            yield
        finally:
            self._in_backward = False
        if not self._reported:
            self.events.backward_ended()

    def _report_loss(self, loss: Tensor, inputs: list[Any] | None) -> None:
        # The product of a sound loss and a large scale can overflow, so the factor is read.
        product, factor = self._last_scaled
        self.events.backward(loss, inputs, factor if product() is loss else None)

    def _optimizer_cleared(self, optimizer: Any, *_: Any, **__: Any) -> Watching:
        self.events.gradients_cleared(
            p for group in optimizer.param_groups for p in group["params"]
        )
        yield

    def _module_cleared(self, module: nn.Module, *_: Any, **__: Any) -> Watching:
        self.events.gradients_cleared(module.parameters())
        yield

    # Optimizers

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        self._n_steps += 1
        self._counted = optimizer if self.events.counts(optimizer) else None
        if self._counted is None:
            return None
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._watched(optimizer, args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, {**kwargs, "closure": self._watched(optimizer, kwargs["closure"])}
        self._report_gradients(optimizer)
        return None

    def _watched(self, optimizer: Any, closure: Callable[..., Any]) -> Callable[..., Any]:
        """With a closure, as in LBFGS and Lightning, gradients exist only once it has run."""

        def watched(*args: Any, **kwargs: Any) -> Any:
            self._in_closure = True
            try:
                loss = closure(*args, **kwargs)
            except BaseException:
                self._depth, self._counted, self._reported = 0, None, False
                raise
            finally:
                self._in_closure = False
            if not self._reported:
                self._gradients_ready(optimizer)
            return loss

        return watched

    def _report_gradients(self, optimizer: Any) -> None:
        self._reported = True
        scaler, given = self._scaler(), self._given_to_scaler()
        unscaled = scaler is None or any(
            torch_private.has_unscaled(scaler, candidate) for candidate in (optimizer, given)
        )
        self.events.before_update(optimizer, still_scaled=not unscaled)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self._counted is not None:
            counted, self._counted, self._reported = self._counted, None, False
            self.events.after_update(counted)

    # GradScaler

    def _note_scale(self, scaler: Any) -> None:
        if (scale := torch_private.current_scale(scaler)) is not None:
            self._scaler = weakref.ref(scaler)
            self.events.scaled(scale)

    def _scale(self, scaler: Any, outputs: Any) -> Watching:
        product = yield
        if isinstance(outputs, Tensor) and outputs.numel() == 1:
            with quietly():
                self._last_scaled = weakref.ref(product), outputs.detach()
        self._note_scale(scaler)

    def _scaler_step(self, scaler: Any, optimizer: Any, *_: Any, **__: Any) -> Watching:
        self._given_to_scaler = weakref.ref(optimizer)
        self._note_scale(scaler)
        n_steps = self._n_steps
        yield
        if n_steps == self._n_steps:
            # The scaler found an overflow and skipped the optimizer. The step still counts.
            optimizer = innermost(optimizer)
            self._before(optimizer, (optimizer,), {})
            self._after(optimizer, (optimizer,), {})
        self._given_to_scaler = lambda: None
