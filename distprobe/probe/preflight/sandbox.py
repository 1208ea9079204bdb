"""Reruns one call of a model on a copy of it, so that nothing of the job's changes.

The copy shares the weights. It has its own buffers, caches and arguments, and no hook of the job's.
A dispatch mode stops the rerun before it would issue a collective or write to a weight.
"""

import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DataParallel, DistributedDataParallel

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Found, arguments
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.hooks.tensors import argument_names
from distprobe.probe.model.layouts import is_dtensor
from distprobe.probe.model.surroundings import has_weights
from distprobe.probe.model.wrappers import join_name, module_type, unwrap, wrapped
from distprobe.probe.rerun.copies import Copier, is_ordinary
from distprobe.probe.rerun.float64 import CannotCheck

# Of each position's features, so many are kept to tell whether it moved.
_FEATURES = 64
_MAX_KEPT = 2**26
# What stands in for a weight that is all zeros, which would hide what flows through it.
_STAND_IN = 0.02
# What stands for any operator that drops at random, among the names of a rerun's operators.
DROPOUT = "dropout"
_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "symm_mem")


@dataclass(eq=False)
class Output:
    """One tensor that a module returned in a rerun."""

    module: str
    module_type: str
    slot: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    # Its first two dimensions, and some of the rest as the third. It is on the CPU, in float32.
    values: Tensor
    # The ATen operators that ran during the module's call, in its children too.
    operators: frozenset[str]
    # The module's first floating-point argument, and how many calls enclose this one.
    given: "Output | None" = None
    depth: int = 0


@dataclass
class Rerun:
    """What the modules returned, in the order in which they finished, and then the model itself."""

    inner: list[Output] = field(default_factory=list)
    returned: list[Output] = field(default_factory=list)
    operators: list[str] = field(default_factory=list)
    n_kept: int = 0
    depth: int = 0


def _excerpt(tensor: Tensor) -> Tensor:
    values = tensor.reshape(*(*tensor.shape, 1, 1)[:2], -1)
    if (width := values.shape[2]) > _FEATURES:
        # An odd stride, so that the features do not all come from one column of an image or head.
        values = values[:, :, :: width // _FEATURES | 1]
    return values.to("cpu", torch.float32, copy=True)


def _drops(name: str, given: Mapping[str, Any]) -> bool:
    """On the CPU, dropout fills a mask with `bernoulli_`. Fused attention has its own."""
    if name == "native_dropout":
        return given.get("train") is not False and given["p"] > 0
    return name == "bernoulli_" or bool(given.get("dropout_p"))


class _Guard(torch_private.QuietDispatchMode):
    def __init__(self, shared: set[int], operators: list[str]) -> None:
        super().__init__()
        self._shared, self._operators = shared, operators

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace in _COLLECTIVES:
            raise CannotCheck("its forward communicates with other ranks")
        for _, tensor in tensors_in(torch_private.written_arguments(func, args, kwargs)):
            if is_ordinary(tensor) and tensor.untyped_storage().data_ptr() in self._shared:
                raise CannotCheck("its forward changes a weight in place")
        name = func.overloadpacket.__name__
        if name == "native_batch_norm" and not args[5]:
            name = "frozen_norm"
        self._operators.append(name)
        if _drops(name, torch_private.named_arguments(func, args, kwargs)):
            self._operators.append(DROPOUT)
        return func(*args, **kwargs)


class _ModelCopier(Copier):
    """Leaves out compiled and data-parallel wrappers, whose copies would call the real module."""

    def copy(self, value: Any, path: str = "", depth: int = 0) -> Any:
        if isinstance(value, torch.Generator):
            return self._copies.setdefault(id(value), (value, value.clone_state()))[1]
        while isinstance(value, nn.Module) and (inner := wrapped(value)) is not None:
            parallel = isinstance(value, DistributedDataParallel | DataParallel)
            if not (parallel or torch_private.is_compiled(value)):
                break
            value = inner
        return super().copy(value, path, depth)

    def whole(self, value: Any) -> Any:
        copied = self.copy(value)
        self.fill_all()
        return copied


def _generators() -> tuple[Any, ...]:
    cuda = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), cuda


def _set_generators(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.cuda.set_rng_state(states[3])


def _refuse_real_modules(thread: int, module: nn.Module, args: Any) -> None:
    # The copies run no global hook.
    if threading.get_ident() == thread and (
        has_weights(module) or any(True for _ in module.buffers())
    ):
        raise CannotCheck(f"it calls a {module_type(module)} that could not be copied")


class Sandbox:
    """One call of `module` as it was about to start. `name` is the prefix of its modules' names."""

    def __init__(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.name = name
        self._shared: set[int] = set()
        self._weights: dict[int, Tensor] = {}
        kept: dict[int, Tensor] = {}

        def keep(tensor: Tensor, path: str) -> Tensor:
            if id(tensor) not in kept:
                kept[id(tensor)] = self._kept(tensor)
            return kept[id(tensor)]

        self._call = _ModelCopier(keep).whole((unwrap(module), args, kwargs))
        self.module: nn.Module = self._call[0]
        found = argument_names(module, arguments(*self._call[1:]))
        # The call's tensors, by the names of its arguments.
        self.inputs = {slot: x for slot, x in found if is_ordinary(x) and x.numel()}
        self.is_sparse = any(x.layout != torch.strided for x in kept.values())
        self.autocast = {
            device: torch.get_autocast_dtype(device)
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        }
        self._generators = _generators()
        self._stand_ins: dict[int, Tensor] | None = None
        # By sample and position, whether the real call's output got a gradient there.
        self.used: Tensor | None = None

    def _kept(self, tensor: Tensor) -> Tensor:
        if is_dtensor(tensor):
            raise CannotCheck("it is sharded, so its forward communicates with other ranks")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise CannotCheck("some of its weights are not made yet, or are offloaded")
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        if is_ordinary(tensor) and tensor.numel():
            self._shared.add(tensor.untyped_storage().data_ptr())
        self._weights[id(tensor)] = tensor
        return tensor

    def _wake_zeros(self) -> dict[int, Tensor]:
        noise, stand_ins = torch.Generator().manual_seed(0), {}
        for key, weight in self._weights.items():
            if weight.requires_grad and is_ordinary(weight) and not weight.any():
                values = torch.randn(weight.shape, generator=noise, device="cpu")
                stand_ins[key] = (_STAND_IN * values).to(weight)
        return stand_ins

    @contextmanager
    def _isolated(self, rerun: Rerun, autocast: bool) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(_set_generators, _generators())
            _set_generators(self._generators)
            refuse = partial(_refuse_real_modules, threading.get_ident())
            stack.callback(register_module_forward_pre_hook(refuse).remove)
            # In eval mode, torch's own encoder would skip its submodules.
            fast_path = torch.backends.mha
            stack.callback(fast_path.set_fastpath_enabled, fast_path.get_fastpath_enabled())
            fast_path.set_fastpath_enabled(False)
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            for device in {"cpu", *self.autocast}:
                dtype = self.autocast.get(device) if autocast else None
                # A weight that was cast without gradients must not stay in autocast's cache.
                stack.enter_context(torch.autocast(device, dtype, dtype is not None, False))
            stack.enter_context(_Guard(self._shared, rerun.operators))
            yield

    def run(
        self,
        changed: Mapping[str, Tensor],
        *,
        exact: bool = False,
        batch_statistics: bool = False,
        embedded: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Rerun:
        """Run the call with `changed` in place of those inputs, and the same random numbers.

        `exact` turns dropout and autocast off. BatchNorm uses its running statistics, or with
        `batch_statistics` keeps the job's mode. `embedded(ids, vectors)` replaces what each
        embedding returns. Call this with autograd off.
        """
        if self._stand_ins is None:
            self._stand_ins = self._wake_zeros()
        given = {id(self.inputs[slot]): tensor for slot, tensor in changed.items()}
        fresh = {**self._weights, **self._stand_ins}

        def convert(tensor: Tensor, path: str) -> Tensor:
            if id(tensor) not in fresh:
                fresh[id(tensor)] = given.get(id(tensor), tensor).clone()
            return fresh[id(tensor)]

        module, args, kwargs = _ModelCopier(convert).whole(self._call)
        rerun = Rerun()
        for path, part in module.named_modules():
            if not isinstance(vars(part).get("forward"), types.MethodType | partial | None):
                # A closure would run the real module.
                del vars(part)["forward"]
            if isinstance(part, torch_private.BatchNorm):
                part.training &= batch_statistics
            elif exact:
                part.training = False
            name = join_name(self.name, path) if path else self.name or "model"
            into = rerun.inner if path else rerun.returned
            torch_private.call_instead(part, partial(_call, rerun, into, name, part, embedded))
        try:
            with self._isolated(rerun, autocast=not exact):
                module(*args, **kwargs)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
            raise CannotCheck(f"its rerun raised {cause}") from None
        finally:
            for part in module.modules():
                # Each copy is in a cycle with its own call.
                torch_private.call_instead(part, print)
        return rerun


def _call(
    rerun: Rerun,
    into: list[Output],
    name: str,
    module: nn.Module,
    embedded: Callable[[Tensor, Tensor], Tensor] | None,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    def excerpts(found: Found, **more: Any) -> Iterator[Output]:
        for slot, tensor in found:
            if is_ordinary(tensor) and tensor.is_floating_point() and tensor.numel():
                if into is rerun.returned or rerun.n_kept < _MAX_KEPT:
                    with torch_private.unobserved():
                        shape, values = tuple(tensor.shape), _excerpt(tensor)
                    rerun.n_kept += values.numel()
                    yield Output(
                        name, module_type(module), slot, shape, tensor.dtype, values, **more
                    )

    given = next(excerpts(arguments(args, kwargs), operators=frozenset()), None)
    start = len(rerun.operators)
    rerun.depth += 1
    # A copy has only the hooks that its own forward adds, as transformers' does to collect outputs.
    output = torch_private.run_forward_hooks(module, args, kwargs, module.forward(*args, **kwargs))
    rerun.depth -= 1
    if embedded is not None and isinstance(module, nn.Embedding) and args:
        with torch_private.unobserved():
            output = embedded(args[0], output)
    operators = frozenset(rerun.operators[start:])
    into += excerpts(tensors_in(output), operators=operators, given=given, depth=rerun.depth)
    return output
