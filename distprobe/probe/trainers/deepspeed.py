"""DeepSpeed's engine and its subclasses.

Its own optimizers call the torch optimizer once for each parameter group, and not at all on an
overflow, so the engine's step is what counts.
"""

from collections.abc import Mapping
from typing import Any

import torch

from distprobe.probe.model import zero
from distprobe.probe.model.optimizers import innermost
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching

_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"


def _trains(engine: Any) -> bool:
    """An engine that only shards a frozen model has no torch optimizer."""
    return isinstance(innermost(engine.optimizer), torch.optim.Optimizer)


class DeepSpeed(Adapter):
    name = "deepspeed"

    def watchers(self) -> Mapping[Target, Watcher]:
        return {
            f"{_ENGINE}.forward": self._forward,
            f"{_ENGINE}.backward": self._backward,
            f"{_ENGINE}._take_model_step": self._step,
        }

    def _announce(self, engine: Any) -> None:
        if _trains(engine):
            self.events.step_comes(engine.module, engine.global_steps, zero.loss_scale(engine))

    def _forward(self, engine: Any, /, *_: Any, **__: Any) -> Watching:
        self._announce(engine)
        yield

    def _backward(self, engine: Any, loss: Any, *_: Any, **options: Any) -> Watching:
        self._announce(engine)
        summed = not options.get("scale_wrt_gas", True)
        self.events.loss(engine.module, loss, self.source, summed=summed)
        yield

    def _step(self, engine: Any, *_: Any, **__: Any) -> Watching:
        # For a script that calls `loss.backward()` itself.
        self.events.backwards_are_averaged()
        optimizer = innermost(engine.optimizer)
        if optimizer is engine.optimizer:
            # A bare torch optimizer steps once, after the engine has clipped.
            yield
            return
        with self.events.updating(engine.module, optimizer, still_scaled=True):
            yield
