"""The schedules of `torch.distributed.pipelining`."""

from collections.abc import Mapping
from typing import Any

from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching

_PACKAGE = "torch.distributed.pipelining"


class Pipelining(Adapter):
    name = "pipelining"

    def watchers(self) -> Mapping[Target, Watcher]:
        return {
            f"{_PACKAGE}.schedules:_PipelineSchedule._compute_loss": self._loss,
            # A stage reduces and rescales its gradients in these, after its last backward pass.
            f"{_PACKAGE}.stage:_PipelineStageBase.perform_reduce_grad|scale_grads": self._reduce,
        }

    def _loss(self, schedule: Any, *_: Any, **__: Any) -> Watching:
        loss = yield
        # A schedule's `eval` computes losses too.
        if schedule._has_backward:
            self.events.loss(None, loss, self.source, summed=not schedule.scale_grads)

    def _reduce(self, *_: Any, **__: Any) -> Watching:
        yield
        self.events.gradients_reduced()
