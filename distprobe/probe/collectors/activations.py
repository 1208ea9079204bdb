"""The `activations` and `activation_grads` probes."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from distprobe.format.wording import some
from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, outputs
from distprobe.probe.model.inspection import Model, module_type, unwrap
from distprobe.probe.model.layouts import Layout, is_dtensor, local_values
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector
from distprobe.probe.step.forwards import batch_layout, readable

if TYPE_CHECKING:
    from distprobe.probe.session import Session

KINDS = frozenset({"activation", "activation_grad"})


def on_gradient(
    tensor: Tensor, callback: Callable[[Tensor], None], alone: bool = True
) -> list[RemovableHandle]:
    """Call back with the gradient of `tensor`'s present values, even if they change in place."""
    base = torch_private.view_base(tensor) if type(tensor) is Tensor else None
    # A part of a larger tensor may just be an output that nothing uses, such as a key cache.
    if base is None or base.grad_fn is None or not (alone or base.numel() == tensor.numel()):
        return [tensor.register_hook(lambda grad: None if grad is None else callback(grad))]
    geometry = (tensor.shape, tensor.stride(), tensor.storage_offset() - base.storage_offset())
    base_stride, fired = base.stride(), False

    def on_view(gradient: Tensor | None) -> None:
        nonlocal fired
        fired = True
        if gradient is not None:
            callback(gradient)

    def on_base(gradient: Tensor | None) -> None:
        # Changing a view in place cuts its own node out of the graph, and the hook with it.
        nonlocal fired
        if not fired and gradient is not None:
            laid_out = gradient.new_empty_strided(gradient.shape, base_stride).copy_(gradient)
            callback(laid_out.as_strided(*geometry))
        fired = False

    return [tensor.register_hook(on_view), base.register_hook(on_base)]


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
    return names | ({block + tail for block in compiled for tail in tails} & model.modules.keys())


class Activations(Collector):
    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._hooks = HookSet()
        self._handles: list[RemovableHandle] = []
        self._chosen: dict[str, frozenset[str]] = {}
        self._fired: set[str] = set()
        self._expected = False
        # What a module returned before its tensor-parallel plan made that a plain tensor.
        self._planned_output: dict[str, tuple[Layout, Any]] = {}
        self._on_gradient = session.errors.guarded("capture activations", self._record_gradient)

    def plan(self) -> None:
        session = self.session
        self._chosen = {kind: session.catalog.names(kind) for kind in KINDS}
        chosen = self._chosen["activation"] | self._chosen["activation_grad"]
        gradients = bool(self._chosen["activation_grad"])
        guarded = partial(session.errors.guarded, "capture activations")
        hooks: dict[Any, Callable[[], ModuleHook]] = {}
        for index, model in enumerate(session.catalog.models):
            for name in _with_twins(model, set(chosen & model.modules.keys())):
                module = model.modules[name]
                listener = guarded(partial(self._ran, index, name, module_type(module)))
                hooks[module, index, name, gradients] = partial(
                    ModuleHook, module, listener, outputs, gradients=gradients, idle=session.is_idle
                )
                if model.topology.size == model.topology.tp_size > 1:
                    inner: nn.Module = unwrap(module)
                    peek = guarded(partial(self._peek, index, name))
                    hooks[inner, index, name] = partial(
                        ModuleHook, inner, peek, outputs, prepend=True, eager_only=True
                    )
        self._hooks.renew(hooks)

    def _peek(self, index: int, name: str, call: Call, found: Callable[[], Found]) -> None:
        self._planned_output.pop(name, None)
        if self.session.kinds & KINDS and len(tensors := found()) == 1:
            if is_dtensor(tensor := tensors[0][1]):
                layout = batch_layout(tensor, self.session.catalog.models[index])
                self._planned_output[name] = (layout, local_values(tensor).shape)

    def _layout(self, model: Model, name: str, tensor: Tensor) -> Layout:
        layout, shape = self._planned_output.pop(name, (None, None))
        if layout is None or layout.layout == "local" or is_dtensor(tensor):
            return batch_layout(tensor, model)
        if layout.layout == "global" and layout.region is not None:
            # The plan may have redistributed it. That goes through a collective, or a new shape.
            if type(tensor) is Tensor and tensor.shape == shape != layout.global_shape:
                return layout
        if tensor.shape == layout.global_shape != shape or (
            tensor.shape == layout.global_shape and layout.region is None
        ):
            return model.topology.local.whole(model.topology.tp_size)
        return model.topology.local

    def _ran(
        self, index: int, name: str, kind: str, call: Call, found: Callable[[], Found]
    ) -> None:
        session = self.session
        # Reentrant checkpointing sends the gradient to the recomputed outputs.
        recomputed = torch_private.in_backward()
        if not (recomputed or session.passes.in_step(index, call)):
            return
        if call.compiled:
            self._check_precision(call, found())
        wanted = [k for k in session.kinds & KINDS if name in self._chosen[k]]
        if not wanted:
            return
        self._fired.add(name)
        model = session.catalog.models[index]
        if call.gradients:
            for slot, gradient in found() if "activation_grad" in wanted else ():
                self._on_gradient(
                    Item(name, None, model.topology.local, slot, kind), index, gradient
                )
            return
        tensors = readable(found())
        layouts = [self._layout(model, name, tensor) for _, tensor in tensors]
        items = [
            Item(name, local_values(tensor), layout, slot, kind)
            for (slot, tensor), layout in zip(tensors, layouts, strict=True)
        ]
        if "activation" in wanted and not recomputed:
            session.record("activation", items)
        if "activation_grad" in wanted and not call.compiled:
            for (_, tensor), item in zip(tensors, items, strict=True):
                if tensor.requires_grad:
                    callback = partial(self._on_gradient, item._replace(tensor=None), index)
                    self._handles += on_gradient(tensor, callback, alone=len(items) == 1)

    def _record_gradient(self, item: Item, index: int, gradient: Tensor) -> None:
        session = self.session
        if is_dtensor(gradient):
            item = item._replace(layout=batch_layout(gradient, session.catalog.models[index]))
        item = item._replace(tensor=local_values(gradient), scale=session.loss_scale)
        session.record("activation_grad", [item])

    def _check_precision(self, call: Call, found: Found) -> None:
        floats = [tensor for _, tensor in found if tensor.is_floating_point()]
        if call.autocast is not None or any(tensor.element_size() < 4 for tensor in floats):
            self.session.errors.warn(
                "fusion",
                "reading activations inside compiled 16-bit code changes what the compiler fuses, "
                "so results may differ in rounding from a job without this probe",
            )

    def begin(self) -> None:
        self._expected = self._expected or bool(self.session.kinds & KINDS)

    def end(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._expected and not self._fired and any(self._chosen.values()):
            self._warn_of_silent()

    def _warn_of_silent(self) -> None:
        silent = sorted(frozenset().union(*self._chosen.values()) - self._fired)
        if not silent:
            return
        cause = "the job did not call them, or called their forward() directly"
        if torch_private.has_compiled():
            cause += "; if they were compiled and run before attach, call torch.compiler.reset()"
        names = some(silent, 5)
        self.session.errors.warn(
            f"silent {len(silent)}", f"the hooks on {names} never fired in a captured step: {cause}"
        )

    def close(self) -> None:
        self.end()
        self._hooks.renew({})
        if self._expected:
            self._warn_of_silent()
