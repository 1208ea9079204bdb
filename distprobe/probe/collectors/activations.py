"""The `activations` and `activation_grads` probes."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distprobe.format.wording import some
from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, Wanted, outputs
from distprobe.probe.hooks.tensors import on_gradient, readable
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import Layout, is_dtensor, local_values
from distprobe.probe.model.wrappers import module_type, unwrap
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Context

KINDS = frozenset({"activation", "activation_grad", "pulse"})
_NONE: frozenset[str] = frozenset()


def _with_twins(model: Model, names: set[str]) -> set[str]:
    """`names`, and their like in every other block if blocks are compiled one by one.

    Such blocks share a graph, which either has a hook for all of them or for none.
    """
    compiled = [name for name in model.blocks if torch_private.is_compiled(model.modules[name])]
    tails = {
        name[len(block) :]
        for block in compiled
        for name in names
        if f"{name}.".startswith(f"{block}.")
    }
    return names | {block + tail for block in compiled for tail in tails}.intersection(
        model.modules
    )


class Activations(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks = HookSet()
        self._handles: list[RemovableHandle] = []
        # The kinds of row that each selected module gets.
        self._kinds_of: dict[str, frozenset[str]] = {}
        self._fired: set[str] = set()
        self._expected = False
        # What a module returned before its tensor-parallel plan made that a plain tensor.
        self._planned_output: dict[str, tuple[Layout, Any]] = {}
        # Each module's position in its model, and for each model the first that had a gradient.
        self._positions: dict[str, int] = {}
        self._first: dict[str, int] = {}
        self._on_gradient = context.errors.guarded("capture activations", self._record_gradient)
        self._on_return = context.errors.guarded("take the pulse", self._pulse_gradient)

    def plan(self) -> None:
        context = self.context
        names = {kind: context.catalog.names(kind) for kind in KINDS}
        names["pulse"] = context.catalog.pulse_modules()
        chosen = _NONE.union(*names.values())
        self._kinds_of = {n: frozenset(kind for kind in KINDS if n in names[kind]) for n in chosen}
        gradients = bool(names["activation_grad"])
        guarded = partial(context.errors.guarded, "capture activations")
        hooks: Wanted = {}
        self._positions, self._first = {}, {}
        for key, model in context.catalog.models.items():
            self._positions |= {name: position for position, name in enumerate(model.modules)}
            for name in _with_twins(model, set(chosen.intersection(model.modules))):
                module = model.modules[name]
                listener = guarded(partial(self._ran, key, name, module_type(module)))
                hooks[module, (key, name, gradients)] = partial(
                    ModuleHook, module, listener, outputs, gradients=gradients, idle=context.is_idle
                )
                if model.topology.size == model.topology.tp_size > 1:
                    inner: nn.Module = unwrap(module)
                    peek = guarded(partial(self._peek, key, name))
                    hooks[inner, (key, name)] = partial(
                        ModuleHook, inner, peek, outputs, prepend=True, eager_only=True
                    )
        self._hooks.renew(hooks)

    def _peek(self, key: str, name: str, call: Call, found: Callable[[], Found]) -> None:
        self._planned_output.pop(name, None)
        if self.context.clock.kinds & KINDS and len(tensors := found()) == 1:
            if is_dtensor(tensor := tensors[0][1]):
                layout = self.context.catalog.models[key].batch_layout(tensor)
                self._planned_output[name] = (layout, local_values(tensor).shape)

    def _layout(self, model: Model, name: str, tensor: Tensor) -> Layout:
        layout, shape = self._planned_output.pop(name, (None, None))
        if layout is None or layout.layout == "local" or is_dtensor(tensor):
            return model.batch_layout(tensor)
        if layout.layout == "global" and layout.region is not None:
            # The plan may have redistributed it. That goes through a collective, or a new shape.
            if type(tensor) is Tensor and tensor.shape == shape != layout.global_shape:
                return layout
        if tensor.shape == layout.global_shape != shape or (
            tensor.shape == layout.global_shape and layout.region is None
        ):
            return model.topology.local.whole(model.topology.tp_size)
        return model.topology.local

    def _ran(self, key: str, name: str, kind: str, call: Call, found: Callable[[], Found]) -> None:
        context = self.context
        # Reentrant checkpointing sends the gradient to the recomputed outputs.
        recomputed = torch_private.in_backward()
        if not (recomputed or context.in_step(key, call)):
            return
        if call.compiled:
            self._check_precision(call, found())
        wanted = context.clock.kinds & self._kinds_of.get(name, _NONE)
        if not wanted or (model := context.catalog.models.get(key)) is None:
            return
        self._fired.add(name)
        if call.gradients:
            for slot, gradient in found() if "activation_grad" in wanted else ():
                self._on_gradient(Item(name, None, model.topology.local, slot, kind), key, gradient)
            return
        tensors, items = readable(found()), []
        for slot, tensor in tensors:
            layout = self._layout(model, name, tensor)
            items.append(Item(name, local_values(tensor), layout, slot, kind))
        if "activation" in wanted and not recomputed:
            context.rows.record("activation", items)
        if "pulse" in wanted and not recomputed:
            # Compiled code reuses its results' memory. Inside a block, tensor parallelism reduces
            # outputs in place, which leaves no trace in their version counters.
            context.pulse.outputs(items, may_wait=not call.compiled and name in model.blocks)
        if call.compiled:
            return
        for (slot, tensor), item in zip(tensors, items, strict=True):
            if not tensor.requires_grad:
                continue
            listeners = [self._on_gradient] if "activation_grad" in wanted else []
            if "pulse" in wanted and self._is_first(key, name):
                listeners.append(self._on_return)
            for listener in listeners:
                callback = partial(listener, Item(name, None, item.layout, slot, kind), key)
                self._handles += on_gradient(tensor, callback, alone=len(items) == 1)

    def _is_first(self, key: str, name: str) -> bool:
        """Whether no module before this one has been seen to need a gradient."""
        position = self._positions[name]
        first = self._first[key] = min(self._first.get(key, position), position)
        return position == first

    def _pulse_gradient(self, item: Item, key: str, gradient: Tensor) -> None:
        scale = self.context.clock.loss_scale
        self.context.pulse.output_gradient(
            item._replace(tensor=local_values(gradient), scale=scale)
        )

    def _record_gradient(self, item: Item, key: str, gradient: Tensor) -> None:
        context = self.context
        name, _, layout, slot, kind, *_ = item
        if is_dtensor(gradient):
            layout = context.catalog.models[key].batch_layout(gradient)
        item = Item(name, local_values(gradient), layout, slot, kind, context.clock.loss_scale)
        context.rows.record("activation_grad", [item])

    def _check_precision(self, call: Call, found: Found) -> None:
        floats = [tensor for _, tensor in found if tensor.is_floating_point()]
        if call.autocast is not None or any(tensor.element_size() < 4 for tensor in floats):
            self.context.errors.warn(
                "fusion",
                "reading activations inside compiled 16-bit code changes what the compiler fuses, "
                "so results may differ in rounding from a job without this probe",
            )

    def begin(self) -> None:
        self._expected = self._expected or bool(self.context.clock.kinds & KINDS)

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._expected and not self._fired and self._kinds_of:
            self._warn_of_silent()

    def _warn_of_silent(self) -> None:
        silent = sorted(self._kinds_of.keys() - self._fired)
        if not silent:
            return
        cause = "the job did not call them, or called their forward() directly"
        modules = (m.modules.get(n) for m in self.context.catalog.models.values() for n in silent)
        if any(isinstance(module, torch.jit.ScriptModule) for module in modules):
            cause = "TorchScript modules take no hooks, so only their parameters can be read"
        if torch_private.has_compiled():
            cause += "; if they were compiled and run before attach, call torch.compiler.reset()"
        names = some(silent, 5)
        self.context.errors.warn(
            f"silent {len(silent)}", f"the hooks on {names} never fired in a captured step: {cause}"
        )

    def close(self) -> None:
        self.end()
        self._hooks.renew({})
        if self._expected:
            self._warn_of_silent()
