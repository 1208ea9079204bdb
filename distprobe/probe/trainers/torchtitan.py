"""torchtitan's training engine, and its trainer in the releases that have no engine.

A chunked loss calls `backward` for each chunk and then for their sum, so those calls would count it
twice. The watched functions return this rank's term of the loss that is printed.
"""

import sys
from collections.abc import Mapping
from typing import Any

from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching

_ENGINE = "torchtitan.training_engine"
_EARLIER = "torchtitan.trainer:Trainer.forward_backward_step"


class TorchTitan(Adapter):
    name = "torchtitan"

    def watchers(self) -> Mapping[Target, Watcher]:
        return {f"{_ENGINE}:TrainingEngine.forward_backward": self._passes, _EARLIER: self._pass}

    def _missing(self, target: str) -> None:
        if target != _EARLIER or _ENGINE not in sys.modules:
            super()._missing(target)

    def _passes(self, engine: Any, *_: Any, **__: Any) -> Watching:
        for part in engine.model_parts:
            self.events.step_comes(part, engine.num_completed_steps)
        result = yield
        if engine.pp_has_last_stage:
            self.events.loss(None, result.loss, self.source, summed=True)

    def _pass(self, trainer: Any, *_: Any, **__: Any) -> Watching:
        for part in trainer.model_parts:
            self.events.step_comes(part, trainer.step - 1)
        loss = yield
        if not trainer.parallel_dims.pp_enabled or trainer.pp_has_last_stage:
            self.events.loss(None, loss, self.source, summed=True)
