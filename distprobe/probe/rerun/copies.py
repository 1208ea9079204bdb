"""Copies of a module and its arguments, so that a rerun changes nothing of the job's."""

import copy
import enum
import random
import types
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.model.layouts import is_dtensor
from distprobe.probe.model.surroundings import OWN_COPIES
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.rerun.float64 import CannotCheck, widest

SHARDED = "it is sharded by tensor parallelism"
COMPILED = "it is compiled"
# An object that is deeper or longer than this is not copied. It is likely a tokenizer or a trainer,
# and no part of the computation.
_MAX_DEPTH, _MAX_LENGTH = 8, 2000
# For each element, a rerun has about six float64 values alive: the copy, the result, a noisy
# rerun's two, a gradient and the tolerance.
_RERUN_BYTES = 48
_SHARED = (type, types.FunctionType, types.ModuleType, enum.Enum)
_SHARED_PACKAGES = ("builtins", "distprobe", "logging", "threading", "torch")
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)


@dataclass(eq=False)
class Source:
    """An input of a call: either a copy, or the job's own tensor with its version counter."""

    label: str
    tensor: Tensor
    requires_grad: bool
    version: int | None = None

    def widened(self) -> Tensor:
        tensor = self.tensor
        if is_dtensor(tensor):
            raise CannotCheck(SHARDED)
        if not is_ordinary(tensor):
            raise CannotCheck(f"its {self.label} is not an ordinary dense tensor")
        if self.version is not None:
            freed = tensor.numel() and not tensor.untyped_storage().nbytes()
            if freed or torch_private.version(tensor) != self.version:
                raise CannotCheck(f"its {self.label} was changed or freed before it could be rerun")
        if tensor.is_floating_point() or tensor.is_complex():
            return tensor.to(widest(tensor.dtype), copy=True)
        return tensor.clone()


def require_room(budget: DeviceBudget, like: Tensor, n_elements: int) -> None:
    """Refuse a rerun on so many elements of inputs and results, if the device budget is spent."""
    if not budget.fits(like, n_elements * _RERUN_BYTES):
        raise CannotCheck(f"its rerun takes too much device memory: {budget.remedy}")


def is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return dense and type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


class _OnDemand(UserDict[str, Any]):
    """A module's parameters or buffers, copied on first use, since a rerun reads few of them."""

    def __init__(self, sources: dict[str, Any], convert: Callable[[Any, str], Any]) -> None:
        self.data, self._convert = dict(sources), convert

    def __getitem__(self, name: str) -> Any:
        value = self.data[name]
        return self._convert(value, name) if isinstance(value, Source) else value


class Copier:
    """Copies nested values, with `convert(tensor or source, path)` in place of each tensor.

    A module's copy starts out empty. `fill` then copies its contents, leaving out its hooks.
    """

    def __init__(self, convert: Callable[[Any, str], Any]) -> None:
        self._convert = convert
        # Each original and its copy, by id. Holding the original keeps its id from being reused.
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._empty: dict[nn.Module, str] = {}

    def has(self, value: Any) -> bool:
        return id(value) in self._copies

    def copy(self, value: Any, path: str = "", depth: int = 0) -> Any:
        if isinstance(value, Tensor | Source):
            return self._convert(value, path)
        if value is None or isinstance(value, str | int | float):
            return value
        if self.has(value):
            return self._copies[id(value)][1]
        if isinstance(value, nn.Module):
            if isinstance(value, torch.jit.ScriptModule):
                raise CannotCheck("it holds a TorchScript module")
            self._empty[value] = path
            empty = object.__new__(type(value))
            OWN_COPIES[id(empty)] = empty
            return self._keep(value, empty)
        if isinstance(value, _GENERATORS):
            return self._keep(value, copy.deepcopy(value))
        if depth > _MAX_DEPTH:
            return value

        def member(key: Any, item: Any) -> Any:
            return self.copy(item, f"{path}.{key}" if path else str(key), depth + 1)

        return self._container(value, member)

    def _keep(self, value: Any, new: Any) -> Any:
        self._copies[id(value)] = (value, new)
        return new

    def _container(self, value: Any, member: Callable[[Any, Any], Any]) -> Any:
        kind: Any = type(value)
        if kind in (set, np.ndarray) or (kind in (list, dict) and len(value) > _MAX_LENGTH):
            return self._keep(value, value.copy())
        if isinstance(value, tuple):
            items = [member(n, item) for n, item in enumerate(value)]
            return getattr(kind, "_make", kind)(items)
        if kind in (list, deque):
            new = self._keep(value, [] if kind is list else deque(maxlen=value.maxlen))
            new.extend(member(n, item) for n, item in enumerate(value))
            return new
        if kind is types.MethodType:
            return kind(value.__func__, member("self", value.__self__))
        if kind is partial:
            args, keywords = member("args", value.args), member("keywords", value.keywords)
            return partial(member("func", value.func), *args, **keywords)
        if isinstance(value, dict):
            new = self._keep(value, kind.__new__(kind))
            if isinstance(value, defaultdict):
                new.default_factory = value.default_factory
            base: Any = OrderedDict if isinstance(value, OrderedDict) else dict
            for key, item in list(value.items()):
                base.__setitem__(new, key, member(key, item))
        elif self._is_state(value):
            new = self._keep(value, kind.__new__(kind))
        else:
            return value
        for key, item in list(getattr(value, "__dict__", {}).items()):
            vars(new)[key] = member(key, item)
        return new

    @staticmethod
    def _is_state(value: Any) -> bool:
        """Whether this is a plain Python object, such as a key cache, that a forward may change."""
        kind: Any = type(value)
        if isinstance(value, _SHARED) or kind.__module__.split(".")[0] in _SHARED_PACKAGES:
            return False
        plain = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
        special = hasattr(kind, "__del__") or bool(getattr(kind, "__slots__", None))
        return plain and hasattr(value, "__dict__") and not special

    def fill(self, module: nn.Module) -> None:
        path, new = self._empty.pop(module), self._copies[id(module)][1]
        attributes, tables, children = torch_private.module_state(module)
        prefix = f"{path}." if path else ""
        # Children first, so that each gets its own name, and not that of some alias.
        for key, table in {**children, **tables}.items():
            if key in tables and any(isinstance(item, Source) for item in table.values()):
                vars(new)[key] = _OnDemand(table, self._convert)
            else:
                vars(new)[key] = {
                    name: self.copy(item, prefix + name) for name, item in table.items()
                }
        vars(new).update({key: self.copy(item, prefix + key) for key, item in attributes.items()})
        torch_private.call_instead(new, lambda *args, **kwargs: new.forward(*args, **kwargs))

    def fill_all(self) -> None:
        while self._empty:
            self.fill(next(iter(self._empty)))
