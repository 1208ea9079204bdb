"""Module hooks that work in eager and compiled code, and that copies of the model leave out.

While torch.compile traces a hook, it puts an operator in the graph that calls back at run time.
The operator is there on every step, so the selection never causes a recompile. It learns which
hook it stands for from a tensor, not a constant, so identical blocks still share one graph.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.nested import replace_tensors, tensors_in
from distprobe.probe.model.layouts import is_dtensor

Found = Sequence[tuple[str, Tensor]]
_SEPARATOR = "\n"


class Call(NamedTuple):
    """The state of torch when a module was called."""

    grad_enabled: bool
    autocast: torch.dtype | None
    compiled: bool = False
    # True when the tensors are the gradients of a compiled module's outputs.
    gradients: bool = False


# Receives the call, and a function that gives its tensors, so that an idle step looks at none.
Listener = Callable[[Call, Callable[[], Found]], None]

_listeners: dict[int, Listener] = {}
_numbers = itertools.count()


def _observe(
    handle: Tensor,
    tensors: list[Tensor],
    slots: str,
    grad_enabled: bool,
    autocast: torch.dtype | None,
    gradients: bool,
) -> None:
    if listener := _listeners.get(int(handle)):
        found = list(zip(slots.split(_SEPARATOR), tensors, strict=False))
        listener(Call(grad_enabled, autocast, True, gradients), lambda: found)


@cache
def _library() -> torch.library.Library:
    library = torch.library.Library("distprobe", "DEF")
    library.define(
        "observe(Tensor handle, Tensor[] tensors, str slots, bool grad_enabled, "
        "ScalarType? autocast, bool gradients) -> ()",
        # A replayed CUDA graph would not call back.
        tags=(torch.Tag.cudagraph_unsafe,),
    )
    library.impl("observe", _observe, "CompositeExplicitAutograd")
    torch.library.register_fake("distprobe::observe", lambda *_: None, lib=library)
    torch_private.keep_in_order(torch.ops.distprobe.observe.default)
    return library


def autocast_dtype() -> torch.dtype | None:
    for device in ("cuda", "cpu"):
        if torch.is_autocast_enabled(device):
            return torch.get_autocast_dtype(device)
    return None


def _local(tensor: Any) -> Tensor:
    return tensor.detach().to_local() if is_dtensor(tensor) else tensor.detach()


class _GradientTap(torch.autograd.Function):
    """Passes a tensor through, and reports its gradient from inside the compiled backward."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, handle: Tensor, slot: str) -> Tensor:
        ctx.save_for_backward(handle)
        ctx.slot = slot
        # A view would forbid later in-place operations. The compiler removes the copy.
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (handle,) = ctx.saved_tensors
        torch.ops.distprobe.observe(handle, [_local(gradient)], ctx.slot, True, None, True)
        return gradient, None, None


def arguments(args: Any, kwargs: Any) -> Found:
    """The tensors that a module was called with, for a hook that runs before it."""
    return [*tensors_in(args), *tensors_in(kwargs)]


def outputs(args: Any, output: Any) -> Found:
    """The tensors that a module returned, for a hook that runs after it."""
    return tensors_in(output)


def nothing(args: Any, value: Any) -> Found:
    return []


class ModuleHook:
    """Tells `listener` of each call of `module`, with the tensors that `pick` finds.

    Eager calls are passed over while `idle` is true.
    """

    def __init__(
        self,
        module: nn.Module,
        listener: Listener,
        pick: Callable[[Any, Any], Found] = nothing,
        *,
        before: bool = False,
        prepend: bool = False,
        always: bool = False,
        eager_only: bool = False,
        gradients: bool = False,
        idle: Callable[[], bool] = lambda: False,
    ) -> None:
        _library()
        self._listener = listener
        self._pick = pick
        self._eager_only = eager_only
        self._gradients = gradients
        self._idle = idle
        self._number = next(_numbers)
        _listeners[self._number] = listener
        with torch.inference_mode(False):
            self._handle = torch.tensor([self._number], device="cpu")
        if before:
            hook = module.register_forward_pre_hook(self, with_kwargs=True, prepend=prepend)
        else:
            hook = module.register_forward_hook(self, prepend=prepend, always_call=always)
        self.registration = torch_private.HiddenHook(module, hook)

    def remove(self) -> None:
        _listeners.pop(self._number, None)
        self.registration.remove()

    def __call__(self, module: nn.Module, args: Any, value: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return None if self._eager_only else self._trace(args, value)
        if not (self._idle() or torch_private.is_tracing()):
            call = Call(torch.is_grad_enabled(), autocast_dtype())
            self._listener(call, lambda: self._pick(args, value))
        return None

    def _trace(self, args: Any, value: Any) -> Any:
        if torch_private.is_exporting():
            return None
        found = self._pick(args, value)
        torch.ops.distprobe.observe(
            self._handle,
            [_local(tensor) for _, tensor in found],
            _SEPARATOR.join([slot for slot, _ in found]),
            torch.is_grad_enabled(),
            autocast_dtype(),
            False,
        )
        if not (self._gradients and torch.is_grad_enabled()):
            return None

        def tap(slot: str, tensor: Tensor) -> Tensor:
            if not tensor.requires_grad:
                return tensor
            return _GradientTap.apply(tensor, self._handle, slot if len(found) > 1 else "")

        return replace_tensors(value, tap)


torch_private.never_compile_alone(ModuleHook.__call__)


class Hook(Protocol):
    registration: torch_private.HiddenHook

    def remove(self) -> None: ...


# For a module and a tag that tells its hooks apart, the function that installs the hook.
Wanted = dict[tuple[nn.Module, Hashable], Callable[[], Hook]]


class HookSet:
    """Renewing the set keeps the hooks that stay, so that compiled code stays valid.

    It holds the modules weakly, and passes over TorchScript modules, which take no hooks.
    """

    def __init__(self) -> None:
        self.hooks: dict[tuple[weakref.ref[nn.Module], Hashable], Any] = {}

    def renew(self, wanted: Wanted) -> None:
        installers = {
            (weakref.ref(module), tag): install
            for (module, tag), install in wanted.items()
            if not isinstance(module, torch.jit.ScriptModule)
        }
        for key, hook in list(self.hooks.items()):
            # Fusing modules for quantisation clears their hooks.
            if key not in installers or not hook.registration.is_in_place():
                self.hooks.pop(key).remove()
        for key, install in installers.items():
            if key not in self.hooks:
                self.hooks[key] = install()
