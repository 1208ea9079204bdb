"""Reads the result of each ATen operator, from the first pass of a selected step to its update."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.model.wrappers import module_type, unwrap
from distprobe.probe.operators.callers import Caller, find_caller
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.update import Update

KIND = "operator"
# The name of the rows of operators that run in no module, such as the loss's.
OUTSIDE = "(script)"
# These compute nothing, and what they return may be memory that nothing has written yet.
_UNWRITTEN = ("empty", "new_empty", "resize", "set_")
# These return their argument's memory, although they are not declared as views.
_ALIASES = ("_unsafe_view", "unsafe_split", "unsafe_chunk")
# Stands for the number of an operator that has no row.
UNSEEN = -1
_COMMUNICATION = ("c10d", "_c10d_functional", "_dtensor", "fsdp", "distprobe", "profiler")


def _storage(tensor: Tensor) -> int | None:
    """The address of a dense tensor's memory, which its views share."""
    dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if type(tensor) in (Tensor, torch.nn.Parameter) and dense and not tensor.is_meta:
        return tensor.untyped_storage().data_ptr() if tensor.numel() else None
    return None


def _public_name(operator: Any) -> str:
    """`torch.log` if torch has a function of that name, and otherwise `aten._softmax`."""
    name = operator.overloadpacket.__name__
    public = operator.namespace == "aten" and not name.startswith("_")
    for prefix, owner in (("torch", torch), ("F", torch.nn.functional), ("Tensor", Tensor)):
        if public and hasattr(owner, name):
            return f"{prefix}.{name}"
    return f"{operator.namespace}.{name}"


class _Mode(torch_private.BackgroundMode):
    def __init__(self, ran: Callable[..., None]) -> None:
        super().__init__()
        self.ran, self.is_on = ran, False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Tensor for kind in types):
            # A subclass, such as DTensor, goes first, and its operators on plain tensors come here.
            return NotImplemented
        result = func(*args, **(kwargs or {}))
        if self.is_on and hasattr(func, "overloadpacket"):
            self.ran(func, (args, kwargs), result, sys._getframe(1))
        return result


torch_private.never_compile_alone(_Mode.__torch_dispatch__)


class Operators(Collector):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mode = _Mode(context.errors.guarded("capture operators", self._ran))
        # The names of the modules by `id`, and their classes by name.
        self._names: dict[int, str] = {}
        self._types: dict[str, str] = {}
        # For each autograd node by its number, the operator that made it and its caller.
        self._nodes: dict[int, tuple[str, Caller]] = {}
        # For each address, the number of the row whose operator last wrote there.
        self._writers: dict[int, int] = {}
        self._counts: Counter[tuple[str, str]] = Counter()
        self._n_rows = 0

    def plan(self) -> None:
        self._names, self._types = {}, {}
        if KIND in self.context.catalog.planned:
            for model in self.context.catalog.models.values():
                for name, module in ((model.name, model.inner), *model.modules.items()):
                    if module is not None:
                        self._names[id(unwrap(module))] = name
                        self._types[name] = module_type(module)

    def _switch(self, on: bool) -> None:
        self._mode.is_on = on
        self._mode.keep_on_stack(on)

    def prepare(self, kinds: frozenset[str]) -> None:
        if KIND in self.context.catalog.planned or self._mode.is_on:
            self._switch(KIND in kinds and self.context.clock.running)

    def before_update(self, update: Update) -> None:
        self.prepare(frozenset())

    def after_update(self, update: Update) -> None:
        # Another optimizer's passes may follow in this step.
        self.prepare(self.context.clock.kinds)

    def _ran(self, operator: Any, given: Any, result: Any, frame: FrameType) -> None:
        context, name = self.context, operator.overloadpacket.__name__
        if operator.namespace in _COMMUNICATION or torch_private.is_transformed():
            return
        if (caller := find_caller(frame, self._names)) is None:
            return
        detail: dict[str, Any] = {"operator": _public_name(operator)}
        node = None if caller.recomputed else torch_private.running_node()
        if node is None:
            self._nodes.setdefault(
                torch_private.next_node_number() - 1, (detail["operator"], caller)
            )
        else:
            made = self._nodes.get(torch_private.node_number(node))
            detail["backward_of"] = made[0] if made else node.name()
            if made:
                # A custom backward has a line of its own.
                caller = Caller(made[1].module, caller.source or made[1].source)
        results = [(slot, x, at) for slot, x in tensors_in(result) if (at := _storage(x))]
        if operator.is_view or name in _ALIASES or not results:
            return
        read = (_storage(tensor) for _, tensor in tensors_in(given))
        sources = {self._writers[address] for address in read if address in self._writers}
        for _, _, address in results:
            self._writers.pop(address, None)
        module, model = caller.module or OUTSIDE, context.catalog.first
        if name.startswith(_UNWRITTEN) or caller.recomputed or model is None:
            return
        if (selection := context.catalog.planned.get(KIND)) is None or not selection.takes(module):
            self._writers.update({address: UNSEEN for _, _, address in results})
            return
        label = f"grad.{name}" if node else name
        ordinal = self._counts[module, label]
        self._counts[module, label] += 1
        detail |= {"source": caller.source, "inputs": sorted(sources)}
        items = []
        # A forward's further results are indices, statistics or workspace for its backward.
        for slot, tensor, address in results if "backward" in name else results[:1]:
            if tensor.is_complex():
                continue
            self._writers[address] = self._n_rows
            place = f"{label}.{ordinal}" + (f".{slot}" if slot and "backward" in name else "")
            extra = {"detail": json.dumps({"number": self._n_rows, **detail})}
            scale = context.clock.loss_scale if node and tensor.is_floating_point() else None
            kind = self._types.get(module)
            items.append(
                Item(module, tensor, model.topology.local, place, kind, scale, extra=extra)
            )
            self._n_rows += 1
        context.rows.record(KIND, items)

    def end(self) -> None:
        self._nodes.clear()
        self._writers.clear()
        self._counts.clear()
        self._n_rows = 0

    def close(self) -> None:
        self._switch(False)
