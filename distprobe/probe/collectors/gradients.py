"""The three gradient probes: before reduction, before clipping, and as the optimizer sees them."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from distprobe.probe import torch_private
from distprobe.probe.collectors.local_gradients import LocalGradients
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, Wanted, outputs
from distprobe.probe.hooks.tensors import ParameterHook
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.output.recorder import Held, quietly
from distprobe.probe.output.rows import ItemLike
from distprobe.probe.patching import patch
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.reduction import reduced_by_hand, reduces_later
from distprobe.probe.step.update import Update

KINDS = frozenset({"grad", "unclipped_grad", "local_grad"})


class Gradients(Collector):
    """Hooks parameters for captured steps only, so that an idle backward calls nothing."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._module_hooks = HookSet()
        self._taps: dict[Weight, ParameterHook] = {}
        self._armed = False
        self._models: dict[Weight, Model] = {}
        self._local: frozenset[Weight] = frozenset()
        # The parameters that had a gradient in the last hooked step, in the order of backward.
        self._order: dict[Weight, int] = {}
        self._order_known = False
        self._queued = False
        self._unclipped: dict[int, Held] = {}
        self._updated: set[int] = set()
        # The gradients of an update that has yet to apply its first part, and may be skipped.
        self._unapplied: Held | None = None
        guarded = partial(context.errors.guarded, "capture gradients")
        self._on_gradient = guarded(self._gradient)
        self._on_output_gradient = guarded(lambda _: self._queue_unclipped())
        self._local_gradients = LocalGradients(context)
        self._on_backward_end = guarded(self._backward_ended)
        self._untap, self._retap = guarded(self._before_swap), guarded(self._tap)
        self._unpatch = patch(torch.utils, "swap_tensors", self._swap)

    def plan(self) -> None:
        context = self.context
        self._disarm()
        self._order_known = False
        models = list(context.catalog.models.values())
        chosen = {weight for kind in KINDS for weight in context.catalog.weights(kind)}
        self._models = {w: m for m in models for w in m.parameters if w in chosen}
        self._local = frozenset(context.catalog.weights("local_grad"))
        self._local_gradients.plan(self._models)
        self._order = {}
        hooks: Wanted = {}
        guarded = partial(context.errors.guarded, "capture gradients")
        for model in models if chosen else ():
            for position, (reference, _) in enumerate(model.units):
                if (unit := reference()) is not None:
                    listener = guarded(partial(self._unit_ran, model.key, position))
                    hook = partial(ModuleHook, unit, listener, eager_only=True)
                    hooks[unit, (model.key, position)] = hook
            if context.catalog.weights("unclipped_grad") and (root := model.root) is not None:
                listener = guarded(self._root_ran)
                hooks[root, "output"] = partial(
                    ModuleHook, root, listener, outputs, eager_only=True
                )
        self._module_hooks.renew(hooks)

    def prepare(self, kinds: frozenset[str]) -> None:
        # `grads` needs hooks only to learn the order of backward.
        if not kinds & (KINDS - {"grad"} if self._order_known else KINDS):
            self._disarm()
        elif not self._armed:
            self._arm()

    def begin(self) -> None:
        self._unclipped, self._updated, self._queued = {}, set(), False
        if "local_grad" in self.context.clock.kinds:
            self._local_gradients.begin()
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
            weight, hook = self._taps.popitem()
            hook.remove(weight.differentiated())

    def _tap(self, weight: Weight) -> None:
        tensor, hook = weight.differentiated(), self._taps.get(weight)
        if tensor is None or (hook is not None and hook.is_on(tensor)):
            return
        if is_lazy(tensor) or not tensor.requires_grad:
            return
        # FSDP1 makes new views for each forward. Their hooks go when their graph does.
        if hook is not None and weight.fsdp is None:
            hook.remove(tensor)
        self._taps[weight] = ParameterHook(tensor, partial(self._on_gradient, weight))

    def _swap(self, original: Callable[..., None], t1: Tensor, t2: Tensor) -> None:
        """Casts and loads swap tensors. After that torch runs no hook of a parameter that had one,
        not even one that the job registers later, so ours comes off for the swap."""
        weights = self._untap(t1, t2) or ()
        try:
            original(t1, t2)
        finally:
            for weight in weights:
                self._retap(weight)

    def _before_swap(self, *tensors: Tensor) -> list[Weight]:
        found = [(w, t) for w, hook in self._taps.items() for t in tensors if hook.is_on(t)]
        for weight, tensor in found:
            self._taps.pop(weight).remove(tensor)
            if torch_private.has_gradient_hooks(tensor) and weight in self._local:
                self.context.errors.warn(
                    "swap",
                    f"{weight.name} was swapped while it had a hook of the job's own. torch runs "
                    "no hook on it from now on, so it has no more local_grad rows",
                )
        return [weight for weight, _ in found]

    def _unit_ran(self, key: str, position: int, call: Call, found: Any) -> None:
        if self._armed:
            for weight in self.context.catalog.models[key].units[position][1]:
                if weight in self._models:
                    self._tap(weight)

    def _root_ran(self, call: Call, found: Callable[[], Found]) -> None:
        # Reentrant checkpointing nests backwards, and the model's output belongs to the outermost.
        self._queued = False
        if "unclipped_grad" in self.context.clock.kinds:
            for _, tensor in found():
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._on_output_gradient)

    def _gradient(self, weight: Weight, gradient: Tensor | None) -> None:
        context = self.context
        if gradient is None or not self._armed or not context.begin():
            return
        if weight not in self._models:
            # The step that has just begun inspected the model again.
            weight = next((w for w in self._models if w.name == weight.name), weight)
        self._order.setdefault(weight, len(self._order))
        if "local_grad" in context.clock.kinds and weight in self._local:
            self._local_gradients.add(weight, gradient, self._taps.get(weight))
        if not self._queued:
            self._queue_unclipped()

    def end(self) -> None:
        self._local_gradients.step_ended()

    def _queue_unclipped(self) -> None:
        if not self._queued and "unclipped_grad" in self.context.clock.kinds:
            if torch_private.in_backward():
                self._queued = True
                torch_private.after_backward(self._on_backward_end)

    def _backward_ended(self) -> None:
        self._queued = False
        if reduces_later(self.context.catalog.models.values()):
            return
        self._hold_unclipped(lambda update: not update.storage.trainer_reduces)

    def reduced(self, optimizer: Any) -> None:
        # Those in no optimizer too, which until now may have included this optimizer's.
        self._hold_unclipped(
            lambda update: optimizer is None or update.optimizer in (optimizer, None)
        )

    def _hold_unclipped(self, is_ready: Callable[[Update], bool]) -> None:
        """Measure now. Only the optimizer's step will show that this backward was the last."""
        context = self.context
        if "unclipped_grad" not in context.clock.kinds:
            return
        for update in context.catalog.updates(context.clock.loss_scale):
            if id(update.optimizer) not in self._updated and is_ready(update):
                items = self._items(update, "unclipped_grad", context.clock.loss_scale)
                self._unclipped[id(update.optimizer)] = context.rows.hold("unclipped_grad", items)

    def before_update(self, update: Update) -> None:
        context = self.context
        self._updated.add(id(update.optimizer))
        # Before an optimizer's first step reveals it, its parameters are held as being in none.
        key = id(update.optimizer) if id(update.optimizer) in self._unclipped else id(None)
        if held := self._unclipped.pop(key, None):
            context.rows.release("unclipped_grad", held)
        if update.replayed is not None:
            context.rows.record("grad", self._left_by_graph(update, update.replayed))
            return
        items = self._items(update, "grad", update.scale)
        if not update.storage.in_parts:
            context.rows.record("grad", items)
        elif items:
            # If the trainer skips this step, it clears the gradients before anyone is told.
            self._unapplied = context.rows.hold("grad", items)

    def _left_by_graph(self, update: Update, addresses: Container[int]) -> list[ItemLike]:
        found = [(w, update.storage.gradient(w)) for w in self._ordered(update, "grad")]
        dense = [(w, placed) for w, placed in found if placed and not placed[0].is_sparse]
        items = [update.item(w, placed) for w, placed in dense if placed[0].data_ptr() in addresses]
        if found and update.optimizer is not None and len(items) < max(len(dense), 1):
            self.context.errors.warn(
                "graph gradients",
                "some gradients have no grad rows, since .grad no longer holds them once the CUDA "
                "graph has run; call zero_grad only before backward, and keep a GradScaler's step "
                "outside the graph",
            )
        return items

    def applying(self, update: Update, stepping: Container[int], factor: float) -> None:
        self._unapplied = None
        found = ((w, update.storage.applied(stepping, w)) for w in self._ordered(update, "grad"))
        gradients = [(weight, placed) for weight, placed in found if placed is not None]
        if factor == 1:
            self.context.rows.record("grad", [update.item(*each) for each in gradients])
            return
        # One at a time, so that there is never a copy of them all.
        for weight, (gradient, layout) in gradients:
            left_out = "large gradients are not read when the trainer clips them"
            if not self.context.rows.device_budget.allows(gradient, gradient.nbytes, left_out):
                continue
            with quietly():
                product: Placed = gradient * factor, layout
            self.context.rows.record("grad", [update.item(weight, product)])

    def after_update(self, update: Update) -> None:
        held, self._unapplied = self._unapplied, None
        if held is not None:
            self.context.rows.release("grad", held)

    def _ordered(self, update: Update, kind: str) -> list[Weight]:
        """The trainable parameters that get a row, in the order of backward."""
        weights = [w for w in update.among(self.context.weights(kind))[::-1] if w.trainable()]
        order, last = self._order, len(self._order)
        return sorted(weights, key=lambda weight: order.get(weight, last))

    def _items(self, update: Update, kind: str, scale: float | Tensor | None) -> list[ItemLike]:
        maybe_unreduced = kind == "unclipped_grad" and not update.storage.trainer_reduces
        models = self.context.catalog.models.values()
        maybe_unreduced = maybe_unreduced and any(m.topology.dp_size != 1 for m in models)
        items, gradient = [], update.storage.gradient
        for weight in self._ordered(update, kind):
            if (placed := gradient(weight)) is not None:
                self._order_known = self._order_known and weight in self._order
                if maybe_unreduced and reduced_by_hand(model := self._models[weight], weight):
                    # The job reduces after backward returns, so this is the rank's own.
                    placed = placed[0], model.topology.local
                items.append(update.item(weight, placed, scale=scale))
            elif update.storage.in_parts:
                # The trainer gives every parameter a gradient, so None means that it is elsewhere.
                continue
            elif update.optimizer is None and weight in self._order:
                self.context.errors.warn(
                    "hidden gradients",
                    f"backward made a gradient for {weight.name}, but the trainer moved it out of "
                    f".grad and .main_grad, so it has no {kind} rows; local_grads still sees it",
                )
            elif (value := weight.value()) is not None:
                items.append(update.item(weight, (None, value[1]), like=value[0]))
        return items

    def close(self) -> None:
        self._local_gradients.flush()
        self._unpatch()
        self._disarm()
        self._module_hooks.renew({})
