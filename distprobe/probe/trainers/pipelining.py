"""The schedules of `torch.distributed.pipelining`."""

from collections.abc import Callable, Mapping
from typing import Any

from distprobe.probe.graph_capture import CAPTURE
from distprobe.probe.patching import patch_on_import
from distprobe.probe.step.events import TrainerEvents
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching

_PACKAGE = "torch.distributed.pipelining"


def _unwatched(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    before, CAPTURE.inferring_shapes = CAPTURE.inferring_shapes, True
    try:
        return original(*args, **kwargs)
    finally:
        CAPTURE.inferring_shapes = before


class Pipelining(Adapter):
    name = "pipelining"

    def __init__(self, events: TrainerEvents, rank: int) -> None:
        super().__init__(events, rank)
        # These run the model, and the loss with its backward pass, on dummy data. They do so again
        # after each evaluation.
        for name in ("_prepare_forward_infra", "_prepare_backward_infra"):
            target = f"{_PACKAGE}.stage:PipelineStage.{name}"
            self.installed.callback(patch_on_import(target, _unwatched, self._missing))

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
