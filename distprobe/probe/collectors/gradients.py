"""The three gradient probes: before reduction, before clipping, and as the optimizer sees them."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import RemovableHandle

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, outputs
from distprobe.probe.model import zero
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.recorder import Held
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Update

if TYPE_CHECKING:
    from distprobe.probe.session import Session

KINDS = frozenset({"grad", "unclipped_grad", "local_grad"})
# A pipeline stage reduces and rescales its gradients in these, after its last backward.
_STAGE_METHODS = ("perform_reduce_grad", "scale_grads")


def _reduced_by_hand(model: Model, weight: Weight) -> bool:
    return weight.fsdp is None and model.ddp is None and model.topology.dp_size != 1


def _reduce_scale(model: Model, weight: Weight) -> float | None:
    """The factor that the reduction applies to the sum of the ranks' gradients."""
    size = model.topology.dp_size
    # A pipeline schedule may divide by its number of micro-batches as well.
    if size is None or model.stage is not None or _reduced_by_hand(model, weight):
        return None
    if isinstance(weight.fsdp, torch_private.Fsdp2Parameter):
        return 1 / (weight.fsdp.divide_factor() or weight.fsdp.data_parallel_mesh().size())
    return 1 / size


class Gradients(Collector):
    """Hooks parameters for captured steps only, so that an idle backward calls nothing."""

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._module_hooks = HookSet()
        self._taps: dict[Weight, tuple[weakref.ref[Tensor], RemovableHandle]] = {}
        self._armed = False
        self._models: dict[Weight, Model] = {}
        self._local: frozenset[Weight] = frozenset()
        self._stages: list[Any] = []
        # The parameters that had a gradient in the last hooked step, in the order of backward.
        self._order: dict[Weight, int] = {}
        self._order_known = False
        self._queued = False
        self._unclipped: dict[int, Held] = {}
        self._updated: set[int] = set()
        guarded = partial(session.errors.guarded, "capture gradients")
        self._on_gradient = guarded(self._gradient)
        self._on_output_gradient = guarded(lambda _: self._queue_unclipped())
        self._on_backward_end = guarded(self._backward_ended)
        self._on_reduced = guarded(self._hold_unclipped)

    def plan(self) -> None:
        session = self.session
        self._disarm()
        self._unwrap_stages()
        self._order_known = False
        if any(zero.hides_gradients(model.engine) for model in session.catalog.models):
            if zero.HIDDEN_KINDS & session.catalog.planned.keys():
                session.errors.warn(
                    "zero",
                    "DeepSpeed's ZeRO keeps reduced gradients and optimizer state to itself, so "
                    "grads, unclipped_grads and optimizer write no rows; local_grads, "
                    "activation_grads and updates do",
                )
        chosen = {weight for kind in KINDS for weight in session.catalog.weights(kind)}
        self._models = {w: m for m in session.catalog.models for w in m.parameters if w in chosen}
        self._local = frozenset(session.catalog.weights("local_grad"))
        hooks: dict[Any, Callable[[], ModuleHook]] = {}
        guarded = partial(session.errors.guarded, "capture gradients")
        for index, model in enumerate(session.catalog.models if chosen else ()):
            for position, (unit, _) in enumerate(model.units):
                listener = guarded(partial(self._unit_ran, index, position))
                key = (unit, index, position)
                hooks[key] = partial(ModuleHook, unit, listener, eager_only=True)
            if session.catalog.weights("unclipped_grad"):
                listener = guarded(self._root_ran)
                hooks[model.root] = partial(
                    ModuleHook, model.root, listener, outputs, eager_only=True
                )
                self._wrap_stage(model.stage)
        self._module_hooks.renew(hooks)

    def prepare(self, kinds: frozenset[str]) -> None:
        # `grads` needs hooks only to learn the order of backward.
        if not kinds & (KINDS - {"grad"} if self._order_known else KINDS):
            self._disarm()
        elif not self._armed:
            self._arm()

    def begin(self) -> None:
        self._unclipped, self._updated, self._queued = {}, set(), False
        if self._armed:
            self._order, self._order_known = {}, True
            # Again on every step, for parameters that were unfrozen or replaced.
            self._arm()

    def _arm(self) -> None:
        self._armed = True
        for weight in self._models:
            if weight.fsdp is None:
                self._tap(weight)

    def _disarm(self) -> None:
        self._armed = False
        while self._taps:
            self._taps.popitem()[1][1].remove()

    def _tap(self, weight: Weight) -> None:
        tensor, tap = weight.differentiated(), self._taps.get(weight)
        if tensor is None or not tensor.requires_grad or (tap and tap[0]() is tensor):
            return
        if is_lazy(tensor):
            return
        # FSDP1 makes new views for each forward. Their hooks go when their graph does.
        if tap and weight.fsdp is None:
            tap[1].remove()
        handle = tensor.register_hook(partial(self._on_gradient, weight))
        self._taps[weight] = (weakref.ref(tensor), handle)

    def _unit_ran(self, index: int, position: int, call: Call, found: Any) -> None:
        if self._armed:
            for weight in self.session.catalog.models[index].units[position][1]:
                if weight in self._models:
                    self._tap(weight)

    def _root_ran(self, call: Call, found: Callable[[], Found]) -> None:
        # Reentrant checkpointing nests backwards, and the model's output belongs to the outermost.
        self._queued = False
        if "unclipped_grad" in self.session.kinds:
            for _, tensor in found():
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._on_output_gradient)

    def _gradient(self, weight: Weight, gradient: Tensor | None) -> None:
        session = self.session
        if gradient is None or not self._armed or not session.begin():
            return
        self._order.setdefault(weight, len(self._order))
        # Megatron's fused kernels add to main_grad themselves, and hand autograd a dummy.
        if "local_grad" in session.kinds and weight in self._local:
            if not getattr(weight.held(), "grad_added_to_main_grad", False):
                placed = weight.place_local(gradient, _reduce_scale(self._models[weight], weight))
                item = Item(weight.name, *placed, "", weight.module_type, session.loss_scale)
                session.record("local_grad", [item])
        self._queue_unclipped()

    def _queue_unclipped(self) -> None:
        if not self._queued and "unclipped_grad" in self.session.kinds:
            if torch_private.in_backward():
                self._queued = True
                torch_private.after_backward(self._on_backward_end)

    def _backward_ended(self) -> None:
        self._queued = False
        for model in self.session.catalog.models:
            ddp_waits = model.ddp is not None and not model.ddp.require_backward_grad_sync
            fsdp_waits = any(w.fsdp and not w.fsdp.reduces() for _, u in model.units for w in u[:1])
            if ddp_waits or fsdp_waits or hasattr(model.stage, _STAGE_METHODS[0]):
                return
        self._hold_unclipped()

    def _hold_unclipped(self) -> None:
        """Measure now. Only the optimizer's step will show that this backward was the last."""
        session = self.session
        for update in (
            session.catalog.updates(session.loss_scale) if "unclipped_grad" in session.kinds else ()
        ):
            if id(update.optimizer) not in self._updated:
                items = self._items(update, "unclipped_grad", session.loss_scale)
                self._unclipped[id(update.optimizer)] = session.hold("unclipped_grad", items)

    def _wrap_stage(self, stage: Any) -> None:
        def reporting(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            self._on_reduced()
            return result

        for name in _STAGE_METHODS:
            if hasattr(stage, name) and name not in vars(stage):
                setattr(stage, name, partial(reporting, getattr(stage, name)))
                self._stages.append((stage, name))
                return

    def _unwrap_stages(self) -> None:
        while self._stages:
            delattr(*self._stages.pop())

    def before_update(self, update: Update) -> None:
        session = self.session
        self._updated.add(id(update.optimizer))
        # Before an optimizer's first step reveals it, its parameters are held as being in none.
        key = id(update.optimizer) if id(update.optimizer) in self._unclipped else id(None)
        if held := self._unclipped.pop(key, None):
            session.release("unclipped_grad", held)
        session.record("grad", self._items(update, "grad", update.scale))

    def _items(self, update: Update, kind: str, scale: float | Tensor | None) -> list[Item]:
        weights = update.among(self.session.weights(kind))[::-1]
        order, last = self._order, len(self._order)
        weights.sort(key=lambda weight: order.get(weight, last))
        items = []
        for weight in weights:
            if not weight.trainable():
                continue
            if (placed := weight.gradient()) is not None:
                self._order_known = self._order_known and weight in order
                if kind == "unclipped_grad" and _reduced_by_hand(
                    model := self._models[weight], weight
                ):
                    # The trainer reduces after backward returns, so this is the rank's own.
                    placed = placed[0], model.topology.local
                items.append(update.item(weight, placed, scale=scale))
            elif update.optimizer is None and weight in self._order:
                self.session.errors.warn(
                    "hidden gradients",
                    f"backward made a gradient for {weight.name}, but the trainer moved it out of "
                    f".grad and .main_grad, so it has no {kind} rows; local_grads still sees it",
                )
            elif (value := weight.value()) is not None:
                items.append(update.item(weight, value, like=value[0])._replace(tensor=None))
        return items

    def close(self) -> None:
        self._disarm()
        self._unwrap_stages()
        self._module_hooks.renew({})
