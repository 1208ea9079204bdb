"""DeepSpeed's engine and its subclasses.

Its own optimizers call the torch optimizer once for each parameter group, and not at all on an
overflow, so the engine's step is what counts.
"""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from distprobe.probe.model.optimizers import innermost
from distprobe.probe.step.update import Storage
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching
from distprobe.probe.trainers.deepspeed_storage import EngineStorage, storage_class
from distprobe.probe.trainers.master_weights import stepping_in_parts

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


def _trains(engine: Any) -> bool:
    """An engine that only shards a frozen model has no torch optimizer."""
    return isinstance(innermost(engine.optimizer), torch.optim.Optimizer)


def _loss_scale(engine: Any) -> float | None:
    """The scale of DeepSpeed's own fp16 scaler."""
    if not engine.fp16_enabled():
        return None
    return float(getattr(engine.optimizer, "loss_scale", None) or engine.optimizer.cur_scale)


def _backward_scale(engine: Any) -> float | None:
    """The scale that a backward pass carries.

    Releases with `engine.scale` apply it only for ZeRO's optimizers. The others divide by it all
    the same.
    """
    scale = _loss_scale(engine)
    left_out = hasattr(engine, "scale") and not hasattr(engine.optimizer, "scale_if_loss")
    return 1.0 if scale and left_out else scale


def _storage(reference: "weakref.ref[Any]", optimizer: Any) -> Storage:
    wrapper = reference()
    if wrapper is optimizer:
        return EngineStorage(optimizer)
    kind = storage_class(wrapper)
    return Storage(optimizer) if kind is None else kind(optimizer, wrapper)


class DeepSpeed(Adapter):
    name = "deepspeed"

    def watchers(self) -> Mapping[Target, Watcher]:
        return {
            f"{_ENGINE}.forward": self._forward,
            f"{_ENGINE}.backward": self._backward,
            f"{_ENGINE}._take_model_step": self._step,
        }

    def _announce(self, engine: Any, scale_of: Callable[[Any], float | None]) -> None:
        if not _trains(engine):
            return
        wrapper = engine.optimizer
        self.events.step_comes(engine.module, engine.global_steps, scale_of(engine))
        self.events.keeps(
            engine.module, innermost(wrapper), partial(_storage, weakref.ref(wrapper))
        )
        if getattr(wrapper, "swap_optimizer", False):
            self.events.warn(
                "nvme",
                "DeepSpeed keeps gradients and optimizer state on NVMe, where they are not read: "
                "grads has rows, but unclipped_grads, optimizer and stop_on_nan see only what is "
                "in memory",
            )

    def _forward(self, engine: Any, /, *_: Any, **__: Any) -> Watching:
        self._announce(engine, _backward_scale)
        yield

    def _backward(
        self, engine: Any, loss: Any, retain_graph: Any = None, scale_wrt_gas: Any = True, **_: Any
    ) -> Watching:
        self._announce(engine, _backward_scale)
        self.events.loss(engine.module, loss, self.source, summed=not scale_wrt_gas)
        yield

    def _step(self, engine: Any, *_: Any, **__: Any) -> Watching:
        self._announce(engine, _loss_scale)
        # For a script that calls `loss.backward()` itself.
        self.events.backwards_are_averaged()
        optimizer = innermost(engine.optimizer)
        self.events.gradients_reduced(optimizer)
        if optimizer is engine.optimizer:
            # A bare torch optimizer steps once, after the engine has clipped.
            yield
            return
        with stepping_in_parts(self.events, engine.module, optimizer):
            yield
