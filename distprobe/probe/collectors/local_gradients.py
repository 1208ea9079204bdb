"""Reads each gradient as backward makes it, before the ranks reduce it."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.hooks.tensors import ParameterHook
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import Layout
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.output.rows import ItemLike, item_of
from distprobe.probe.step.collector import Context
from distprobe.probe.step.reduction import reduced_by_hand
from distprobe.probe.step.waiting import Waiting

KIND = "local_grad"
# Copying a larger gradient takes the device longer than a launch takes the host.
_WORTH_A_COPY = 32 * 10**6


def _reduce_scale(model: Model, weight: Weight) -> float | None:
    """The factor that the reduction applies to the sum of the ranks' gradients."""
    size = model.topology.dp_size
    # A pipeline schedule may divide by its number of micro-batches as well.
    if size is None or model.stage is not None or reduced_by_hand(model, weight):
        return None
    if isinstance(fsdp := weight.fsdp, torch_private.Fsdp2Parameter):
        return 1 / (fsdp.divide_factor() or fsdp.data_parallel_mesh().size())
    return 1 / size


class _Known(NamedTuple):
    """The layout of a weight's plain gradient, and the factor of FSDP's that it was found for."""

    layout: Layout
    divide_factor: float | None


class LocalGradients:
    """Gradients wait for each other, so that many are read in one launch.

    Autograd makes a gradient the parameter's `.grad`, unless someone else holds that tensor, and
    then it makes a copy. Holding a view avoids the copy. But a collective, or a write to `.data`,
    changes `.grad` and leaves no trace of it, and the job may do so on only some steps. So the
    gradient itself is held in a job that reduces by hand, or that has hooks of its own on
    parameters or on its modules' backward passes.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._models: Mapping[Weight, Model] = {}
        self._known: dict[Weight, _Known] = {}
        budget, options = context.rows.device_budget, context.settings.stats
        self._waiting = Waiting(budget, options, self._read, self._lost)
        self._waiting_weights: set[Weight] = set()
        self._holds_views = False
        self.flush = context.errors.guarded("capture gradients", self._waiting.flush)

    def plan(self, models: Mapping[Weight, Model]) -> None:
        self._models, self._known = models, {}
        self._holds_views = not any(reduced_by_hand(m, weight) for weight, m in models.items())

    def begin(self) -> None:
        if self._holds_views:
            models = self._context.catalog.models.values()
            self._holds_views = not any(model.has_backward_hooks() for model in models)

    def add(self, weight: Weight, gradient: Tensor, hook: ParameterHook | None) -> None:
        """`hook` is the one that is being called with the gradient."""
        held, waiting = weight.held(), self._waiting
        # Megatron's fused kernels add to main_grad themselves, and hand autograd a dummy.
        if getattr(held, "grad_added_to_main_grad", False):
            return
        # Another hook on the gradient could change that tensor itself.
        is_alone = hook is not None and hook.is_alone
        if self._holds_views and (not is_alone or self._is_followed(weight, held)):
            self._holds_views = False
            waiting.flush()
        if weight in self._waiting_weights:
            # Its second gradient is about to be added to its first.
            waiting.flush()
        values, layout = self._place(weight, gradient)
        may_wait = is_alone and values is gradient and torch_private.in_backward()
        if may_wait and self._holds_views:
            values = torch_private.view_of(gradient)
        elif may_wait:
            may_wait = not gradient.is_sparse and gradient.nbytes <= _WORTH_A_COPY
        scale, seq = self._context.clock.loss_scale, self._context.rows.next_place()
        if waiting.add(item_of(weight, (values, layout), scale=scale, seq=seq), values, may_wait):
            torch_private.when_graph_is_done(self.flush)
            self._waiting_weights.clear()
        self._waiting_weights.add(weight)

    def _is_followed(self, weight: Weight, held: Tensor) -> bool:
        """Whether a hook of the job's runs once this gradient has been accumulated."""
        if torch_private.has_accumulation_hooks(held):
            return True
        # Asking the node leaves an empty hook on it, and DDP and FSDP keep theirs for good.
        unwrapped = weight not in self._known and weight.fsdp is None
        return unwrapped and self._models[weight].ddp is None and torch_private.node_has_hooks()

    def _place(self, weight: Weight, gradient: Tensor) -> Placed:
        fsdp, known = weight.fsdp, self._known.get(weight)
        factor = fsdp.divide_factor() if isinstance(fsdp, torch_private.Fsdp2Parameter) else None
        is_plain = type(gradient) is Tensor and not gradient.is_nested
        if is_plain and known is not None and known.divide_factor == factor:
            return gradient, known.layout
        placed = weight.place_local(gradient, _reduce_scale(self._models[weight], weight))
        if is_plain:
            self._known[weight] = _Known(placed[1], factor)
        return placed

    def _read(self, items: list[ItemLike], gradients: list[Tensor]) -> None:
        self._context.rows.record(KIND, items)

    def _lost(self, count: int) -> None:
        reason = "the job changed a gradient before it was read; from now on each is read at once"
        self._context.rows.drop(count, reason)

    def step_ended(self) -> None:
        self._waiting.step_ended()
