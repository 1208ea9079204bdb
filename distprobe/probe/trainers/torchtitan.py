"""torchtitan's training engine."""

from collections.abc import Mapping
from typing import Any

from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching


class TorchTitan(Adapter):
    name = "torchtitan"

    def watchers(self) -> Mapping[Target, Watcher]:
        return {"torchtitan.training_engine:TrainingEngine.forward_backward": self._passes}

    def _passes(self, engine: Any, *_: Any, **__: Any) -> Watching:
        for part in engine.model_parts:
            self.events.step_comes(part, engine.num_completed_steps)
        # A chunked loss calls `backward` for each chunk and then for their sum, so those calls
        # would count it twice. The result is this rank's term of the loss that is printed.
        result = yield
        if engine.pp_has_last_stage:
            self.events.loss(None, result.loss, self.source, summed=True)
