"""Notices optimizer steps, those that GradScaler skips included, and the loss scale."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.model.optimizers import innermost


class StepListener(Protocol):
    def counts(self, optimizer: Any) -> bool: ...
    def before_update(self, optimizer: Any, still_scaled: bool) -> None: ...
    def after_update(self, optimizer: Any) -> None: ...
    def scaled(self, scale: Tensor) -> None: ...


_watches: list["OptimizerWatch"] = []
_originals: dict[tuple[type, str], Any] = {}


def _watching_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def wrapper(scaler: Any, *args: Any, **kwargs: Any) -> Any:
        result = scale(scaler, *args, **kwargs)
        if not torch.compiler.is_dynamo_compiling():
            for watch in _watches:
                watch.on_scale(scaler)
        return result

    return wrapper


def _watching_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def wrapper(scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        counts = [(watch, watch.on_scaler_step(scaler, optimizer)) for watch in _watches]
        result = step(scaler, optimizer, *args, **kwargs)
        for watch, count in counts:
            watch.on_scaler_stepped(optimizer, count)
        return result

    return wrapper


def _patch_scalers(kind: type[GradScaler] = GradScaler) -> None:
    # GradScaler has no hooks, and on overflow it never calls the optimizer.
    for name, wrap in (("scale", _watching_scale), ("step", _watching_step)):
        if name in vars(kind) and (kind, name) not in _originals:
            _originals[kind, name] = vars(kind)[name]
            setattr(kind, name, wrap(vars(kind)[name]))
    for subclass in kind.__subclasses__():
        _patch_scalers(subclass)


class OptimizerWatch:
    """Tells its listener once of each step, however many optimizers wrap each other."""

    def __init__(self, listener: StepListener, errors: ErrorReporter) -> None:
        self._listener = listener
        self._depth = 0
        self._in_closure = False
        self._counted: Any = None
        self._n_steps = 0
        self._scaler: Any = None
        self._given_to_scaler: Callable[[], Any] = lambda: None

        def guarded(function: Callable[..., Any]) -> Callable[..., Any]:
            return errors.guarded("follow the optimizer", function)

        self.on_scale = guarded(self._scale)
        self.on_scaler_step = guarded(self._scaler_step)
        self.on_scaler_stepped = guarded(self._scaler_stepped)
        self._gradients_ready = guarded(self._report_gradients)
        self._handles = [
            register_optimizer_step_pre_hook(torch.compiler.disable(guarded(self._before))),
            register_optimizer_step_post_hook(torch.compiler.disable(guarded(self._after))),
        ]
        _watches.append(self)
        _patch_scalers()

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        _watches.remove(self)
        while _originals and not _watches:
            (kind, name), original = _originals.popitem()
            setattr(kind, name, original)

    def forward_began(self) -> None:
        """Outside a closure no step is under way, even if an exception cut the last one short."""
        if not self._in_closure:
            self._depth = 0

    def _before(self, optimizer: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        if self._depth > 1:
            return None
        self._n_steps += 1
        self._counted = optimizer if self._listener.counts(optimizer) else None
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
        waiting = True

        def watched(*args: Any, **kwargs: Any) -> Any:
            nonlocal waiting
            self._in_closure = True
            try:
                loss = closure(*args, **kwargs)
            finally:
                self._in_closure = False
            if waiting:
                waiting = False
                self._gradients_ready(optimizer)
            return loss

        return watched

    def _report_gradients(self, optimizer: Any) -> None:
        scaler, given = self._scaler, self._given_to_scaler()
        unscaled = scaler is None or any(
            torch_private.has_unscaled(scaler, candidate) for candidate in (optimizer, given)
        )
        self._listener.before_update(optimizer, not unscaled)

    def _after(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        self._depth = max(self._depth - 1, 0)
        if self._depth == 0 and self._counted is not None:
            counted, self._counted = self._counted, None
            self._listener.after_update(counted)

    def _scale(self, scaler: Any) -> None:
        if (scale := torch_private.current_scale(scaler)) is not None:
            self._scaler = scaler
            self._listener.scaled(scale)

    def _scaler_step(self, scaler: Any, optimizer: Any) -> int:
        self._given_to_scaler = weakref.ref(optimizer)
        self._scale(scaler)
        return self._n_steps

    def _scaler_stepped(self, optimizer: Any, n_steps: int) -> None:
        if n_steps == self._n_steps:
            # The scaler found an overflow and skipped the optimizer. The step still counts.
            optimizer = innermost(optimizer)
            self._before(optimizer, (optimizer,), {})
            self._after(optimizer, (optimizer,), {})
        self._given_to_scaler = lambda: None
