"""Records one call of a module, with its inputs and results, so that it can be run again.

Only the module's own code is checked. In the rerun, each child returns the output that it really
returned. So a tensor that the module passes to a child counts as one of the module's results, and
the child's output counts as one of its inputs. An error then shows only in the module that made it,
and children may be random or sharded.
"""

import random
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import arguments
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.hooks.tensors import argument_names
from distprobe.probe.model.layouts import is_dtensor
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.rerun.copies import SHARDED, Copier, Source, is_ordinary, require_room
from distprobe.probe.rerun.float64 import OTHER_PATH, RANDOM, CannotCheck, Float64, Trace
from distprobe.probe.rerun.formulas import UnfusedMode
from distprobe.probe.rerun.graph import (
    CallGradients,
    GradientHooks,
    ResultEdge,
    edge_of,
    result_edges_of,
)
from distprobe.probe.rerun.tolerance import Verdict, judge
from distprobe.reference.registry import registered_for


def random_state() -> tuple[Any, ...]:
    """The state of every global random generator, which changes when a number is drawn."""
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        states.append(torch.cuda.get_rng_state())
    legacy: Any = np.random.get_state()
    return random.getstate(), legacy[1].tobytes(), legacy[2:], [s.numpy().tobytes() for s in states]


def output_slots(output: Any) -> list[tuple[str, Tensor]]:
    found = tensors_in(output)
    return [(f"output.{path}" if len(found) > 1 else "output", tensor) for path, tensor in found]


@dataclass(eq=False)
class _ChildCall:
    module: nn.Module
    # A copy of each tensor that the child was given, or None if it was recorded earlier.
    handed: list[Source | None]
    # The positions of the arguments that the child changed in place, and their new values.
    changed: dict[int, Source] = field(default_factory=dict)
    output: Any = None


@dataclass(eq=False)
class Replay:
    """Everything needed to rerun one call. It keeps no reference to the job's autograd graph."""

    # The module, its arguments and its keywords, with a Source for each tensor.
    call: Any = None
    registered: Callable[..., Any] | None = None
    # Whether the job has replaced the instance's forward by something that cannot be copied.
    patched: bool = False
    children: list[_ChildCall] = field(default_factory=list)
    # The slot of each returned tensor, or None for one that the module only passed on.
    returned: list[str | None] = field(default_factory=list)
    dtype: torch.dtype | None = None
    result_dtypes: set[torch.dtype] = field(default_factory=set)
    autocast: torch.dtype | None = None

    def trace(self) -> Trace:
        return Trace({torch.float64, *self.result_dtypes}, self.autocast)

    def rerun(self, arithmetic: Float64) -> tuple[dict[str, Tensor], dict[Source, Tensor]]:
        """Run the call again. Returns its results by slot, and the autograd leaf of each input."""
        results: dict[str, Tensor] = {}
        leaves: dict[Source, Tensor] = {}
        values: dict[Source, Tensor] = {}
        backward = torch.is_grad_enabled()

        def as_float64(source: Source, path: str = "") -> Tensor:
            if source not in values:
                value = values[source] = source.widened()
                if backward and source.requires_grad:
                    leaves[source] = value.requires_grad_()
                    if source.version is None:
                        # A leaf could not be changed in place.
                        with torch.enable_grad():
                            values[source] = value.clone()
            return values[source]

        def replay_child(calls: Iterator[_ChildCall], /, *args: Any, **kwargs: Any) -> Any:
            call, given = next(calls, None), [tensor for _, tensor in arguments(args, kwargs)]
            if call is None or len(given) != len(call.handed):
                raise CannotCheck(OTHER_PATH)
            for source, tensor in zip(call.handed, given, strict=True):
                if source is not None:
                    results[source.label], values[source] = tensor.clone(), tensor
            for position, source in call.changed.items():
                values[source] = given[position].copy_(as_float64(source))
            return copier.copy(call.output)

        copier = Copier(as_float64)
        module, args, kwargs = copier.copy(self.call)
        copier.fill_all()
        for child in {call.module for call in self.children}:
            calls = iter([call for call in self.children if call.module is child])
            torch_private.call_instead(copier.copy(child), partial(replay_child, calls))
        plain = UnfusedMode(arithmetic, self.dtype or torch.get_default_dtype())
        with plain.running(trust_functions=self.registered is not None):
            if forward := self.registered or plain.known(module):
                output = forward(module, *args, **kwargs)
            else:
                output = module.forward(*args, **kwargs)
        tensors = [tensor for _, tensor in tensors_in(output)]
        # A reference may leave out what follows the main result, such as attention weights.
        if len(tensors) != len(self.returned) and not (self.registered and tensors):
            raise CannotCheck(
                f"it returned {len(self.returned)} tensors, and its rerun {len(tensors)}"
            )
        results.update({slot: x for slot, x in zip(self.returned, tensors, strict=False) if slot})
        return results, leaves

    def judge_backward(self, flow: CallGradients) -> tuple[list[Verdict], Trace]:
        if flow.leaked:
            raise CannotCheck("gradients reach it other than through its outputs")
        sources = {f"grad.{s.label}": s for s in flow.outgoing if s.tensor.is_floating_point()}

        def compute(arithmetic: Float64) -> dict[str, Tensor]:
            with torch.enable_grad():
                results, leaves = self.rerun(arithmetic)
            if not all(slot in results and results[slot].requires_grad for slot in flow.incoming):
                raise CannotCheck("its reference lacks the gradient of one of its outputs")
            used = {slot: leaves[source] for slot, source in sources.items() if source in leaves}
            outputs = [results[slot] for slot in flow.incoming]
            incoming = [gradient.clone() for gradient in flow.incoming.values()]
            gradients = torch.autograd.grad(
                outputs, list(used.values()), incoming, materialize_grads=True
            )
            found = dict(zip(used, gradients, strict=True))
            for slot, gradient in found.items() if arithmetic.noisy else ():
                if terms := flow.narrow_sums.get(gradient.numel()):
                    found[slot] = arithmetic.disturb(gradient, arithmetic.trace.unit * terms**0.5)
            return found

        actuals = {}
        for slot, source in sources.items():
            gradient = flow.outgoing[source]
            actuals[slot] = torch.zeros_like(source.tensor) if gradient is None else gradient
        trace = self.trace()
        trace.dtypes |= flow.dtypes
        # GradScaler makes gradients overflow on purpose, and such a backward cannot be checked.
        if not (
            actuals and flow.incoming and all(g.isfinite().all() for g in flow.incoming.values())
        ):
            return [], trace
        return judge(compute, actuals, trace), trace


class CallRecorder:
    """Records a module call from its start to its end. Call its methods with autograd off."""

    def __init__(
        self, module: nn.Module, args: Any, kwargs: Any, autocast: Any, budget: DeviceBudget
    ) -> None:
        self._budget, self._n_elements = budget, 0
        self.replay = Replay(registered=registered_for(type(module)), autocast=autocast)
        self.results: dict[str, Tensor] = {}
        # Why the backward cannot be checked, if it cannot.
        self.no_backward: str | None = None
        # The tensors recorded so far, by id and version. Holding a tensor keeps its id from being
        # reused.
        self._known: dict[tuple[int, int], tuple[Tensor, Source]] = {}
        self._labels: set[str] = set()
        self._edges: dict[Hashable, Source] = {}
        self._result_edges: dict[Hashable, ResultEdge] = {}
        # The sequence numbers of the autograd nodes made by the module itself, not by a child.
        self._own: list[range] = []
        # A cycle here would keep the job's module alive until the garbage collector runs.
        self._copier = Copier(partial(CallRecorder._source, weakref.proxy(self)))
        found = argument_names(module, arguments(args, kwargs))
        floats = [tensor.dtype for _, tensor in found if tensor.is_floating_point()]
        self.replay.dtype = floats[0] if floats else None
        for label, tensor in found:
            self._source(tensor, "input" if len(found) == 1 else label, copy=True)
        # Copy the module's own buffers now, before forward changes them. Its children are copied
        # when the call ends.
        attributes, tables, _ = torch_private.module_state(module)
        for table in (*tables.values(), attributes):
            for label, tensor in tensors_in(table):
                self._source(tensor, label, copy=not isinstance(tensor, nn.Parameter))
        self.replay.call = self._copier.copy((module, args, kwargs))
        self._copier.fill(module)
        self._choose_forward(module, vars(self.replay.call[0]))
        self._resume()

    def _choose_forward(self, module: nn.Module, attributes: dict[str, Any]) -> None:
        forward = attributes.get("forward")
        standard = type(module).forward.__module__.startswith("torch.nn.")
        if forward and (standard or not isinstance(forward, types.MethodType | partial)):
            # A closure would run the real module, so the rerun uses the class's forward instead.
            del attributes["forward"]
            self.replay.patched = not (standard or self.replay.registered)

    def _resume(self) -> None:
        self._resumed = (torch_private.next_node_number(), random_state())

    def _pause(self) -> None:
        self._own.append(range(self._resumed[0], torch_private.next_node_number()))
        if random_state() != self._resumed[1]:
            raise CannotCheck(RANDOM)

    def _source(self, tensor: Tensor, label: str, copy: bool = False, made: bool = False) -> Source:
        key = (id(tensor), torch_private.version(tensor))
        if key not in self._known:
            while label in self._labels:
                label += "'"
            self._labels.add(label)
            values = torch_private.awaited(tensor).detach()
            copy = copy and is_ordinary(values)
            if is_ordinary(values) and not values.is_cpu:
                self._n_elements += values.numel()
                require_room(self._budget, values, self._n_elements)
            source = Source(label, values.clone() if copy else values, tensor.requires_grad)
            if copy and not values.is_cpu:
                self._budget.hold(source, values.nbytes)
            source.version = None if copy else key[1]
            self._known[key] = (tensor, source)
            if tensor.requires_grad and not made:
                self._edges[edge_of(tensor)] = source
        return self._known[key][1]

    def _result(self, slot: str, tensor: Tensor) -> Source | None:
        """Note a tensor that the module's own code has made, and not merely passed on."""
        if is_dtensor(tensor):
            raise CannotCheck(SHARDED)
        if (id(tensor), torch_private.version(tensor)) in self._known:
            return None
        source = self._source(tensor, slot, copy=True, made=True)
        if tensor.is_floating_point() and is_ordinary(source.tensor):
            self.results[source.label] = source.tensor
            self.replay.result_dtypes.add(tensor.dtype)
            self.replay.dtype = self.replay.dtype or tensor.dtype
            if tensor.requires_grad:
                self._result_edges = result_edges_of(source.label, tensor) | self._result_edges
        return source

    def enter_child(
        self, name: str, child: nn.Module, args: Any, kwargs: Any
    ) -> Callable[..., None]:
        """Record a child's arguments, and return a function to call with its output."""
        self._pause()
        if torch_private.in_autograd_function():
            self.no_backward = "it runs its children under reentrant checkpointing"
        found = argument_names(child, arguments(args, kwargs))
        slots = [f"{name}.{label if len(found) > 1 else 'input'}" for label, _ in found]
        tensors = [tensor for _, tensor in found]
        call = _ChildCall(child, list(map(self._result, slots, tensors)))
        versions = list(map(torch_private.version, tensors))

        def leave(output: Any) -> None:
            for slot, tensor in output_slots(output):
                self._source(tensor, f"{name}.{slot}", copy=True)
            for position, tensor in enumerate(tensors):
                if torch_private.version(tensor) != versions[position]:
                    call.changed[position] = self._source(tensor, slots[position], copy=True)
            call.output = Copier(self._source).copy(output, name)
            self.replay.children.append(call)
            self._resume()

        return leave

    def finish(self, output: Any) -> None:
        self._pause()
        for slot, tensor in output_slots(output):
            source = self._result(slot, tensor)
            self.replay.returned.append(None if source is None else source.label)
        self._copier.fill_all()
        for call in self.replay.children:
            if not self._copier.has(call.module):
                raise CannotCheck("it calls a module that is neither its own nor an argument")
            call.module = self._copier.copy(call.module)

    def hook_gradients(self, done: Callable[[CallGradients], None], guarded: Any) -> None:
        """Have `done` called when a backward has passed through the call."""
        # A view that was changed in place sends some of its gradient straight to its base.
        split = {
            source
            for (_, version), (tensor, source) in self._known.items()
            if torch_private.view_base(tensor) is not None
            and torch_private.version(tensor) != version
        }
        edges = {edge: None if source in split else source for edge, source in self._edges.items()}

        def is_own(node: Any) -> bool:
            return any(torch_private.node_number(node) in numbers for numbers in self._own)

        GradientHooks(done).install(self._result_edges, edges, is_own, guarded)
