"""Whether the gradients have been reduced over the ranks by the time that backward returns."""

from collections.abc import Iterable

from distprobe.probe import torch_private
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.weights import Weight


def reduced_by_hand(model: Model, weight: Weight) -> bool:
    """Whether no wrapper reduces this gradient, so that the job does it later if at all."""
    return weight.fsdp is None and model.ddp is None and model.topology.dp_size != 1


def reduces_later(models: Iterable[Model]) -> bool:
    """Whether DDP, FSDP or a pipeline has put the reduction off until another micro-batch."""
    for model in models:
        ddp_waits = model.ddp is not None and not model.ddp.require_backward_grad_sync
        fsdp_waits = any(w.fsdp and not w.fsdp.reduces() for _, u in model.units for w in u[:1])
        if ddp_waits or fsdp_waits or torch_private.reduces_later(model.stage):
            return True
    return False
