"""Reads the gradients that flow into and out of one module call, without changing the graph.

An identity node around the call would isolate them too, but it would regroup the sums that
autograd makes, and so change training in the last bit. Hooks on the call's own nodes do not.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.model.layouts import local_values
from distprobe.probe.output.recorder import quietly
from distprobe.probe.rerun.copies import Source
from distprobe.probe.rerun.float64 import widest

# One output of an autograd node: the node's index in GradientHooks, and the output's number.
Port = tuple[int, int]


def edge_of(tensor: Tensor) -> Hashable:
    """The autograd edge that will receive the gradient of `tensor`'s current values."""
    return id(tensor) if tensor.grad_fn is None else (tensor.grad_fn, tensor.output_nr)


@dataclass(frozen=True)
class ResultEdge:
    """An autograd edge through which the gradient of one of the call's results arrives."""

    slot: str
    # Set if the result is a view and this is the edge of its base. It holds the base's strides, and
    # the view's shape, strides and offset.
    geometry: tuple[Any, ...] | None = None

    def of_result(self, gradient: Tensor) -> Tensor:
        if self.geometry is None:
            return gradient
        stride, *place = self.geometry
        return gradient.new_empty_strided(gradient.shape, stride).copy_(gradient).as_strided(*place)


def result_edges_of(slot: str, tensor: Tensor) -> dict[Hashable, ResultEdge]:
    result_edges = {edge_of(tensor): ResultEdge(slot)}
    base = torch_private.view_base(tensor) if type(tensor) is Tensor else None
    if base is not None and base.grad_fn is not None and base.numel() == tensor.numel():
        # Changing a view in place later cuts its own node out of the graph.
        offset = tensor.storage_offset() - base.storage_offset()
        result_edges[edge_of(base)] = ResultEdge(
            slot, (base.stride(), tensor.shape, tensor.stride(), offset)
        )
    return result_edges


@dataclass
class CallGradients:
    """The gradients of one backward through the call, in float64."""

    task: int
    incoming: dict[str, Tensor] = field(default_factory=dict)
    # What this call alone added to each source's gradient. None if it should have, and did not.
    outgoing: dict[Source, Tensor | None] = field(default_factory=dict)
    dtypes: set[torch.dtype] = field(default_factory=set)
    # For the size of each LayerNorm weight, how many terms were added in 16 bits for its gradient.
    narrow_sums: dict[int, int] = field(default_factory=dict)
    # Whether a gradient came in other than through a result, as with a stored auxiliary loss.
    leaked: bool = False
    # The sum of what the call's own nodes sent to each port, and how far rounding can move it.
    sent: dict[Port, tuple[Tensor, Tensor | float]] = field(default_factory=dict)
    reached: set[int] = field(default_factory=set)
    n_done: int = 0


class GradientHooks:
    """Hooks on one call's autograd nodes, which collect its gradients during backward.

    The nodes keep this object alive. It must not refer back to them, or the graph would never be
    freed.
    """

    def __init__(self, done: Callable[[CallGradients], None]) -> None:
        self._done = done
        self._routes: list[list[Source | Port | None]] = []
        self._result_edges: dict[Port, ResultEdge] = {}
        self._flow = CallGradients(-1)

    def install(
        self,
        result_edges: Mapping[Any, ResultEdge],
        sources: Mapping[Any, Source | None],
        is_own: Callable[[Any], bool],
        guarded: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        nodes: list[Any] = []
        numbers: dict[Any, int] = {}

        # It must not call itself: that cycle would keep the job's graph and module alive.
        def route(node: Any, result: int) -> Source | Port | None:
            if node is None or (node, result) in sources:
                return sources.get((node, result))
            if hasattr(node, "variable"):
                return sources.get(id(node.variable))
            # Autocast casts a weight once, and all the calls that use it share that node.
            if node.name() == "ToCopyBackward0" and (node, result) not in result_edges:
                if hasattr(leaf := node.next_functions[0][0], "variable"):
                    return sources.get(id(leaf.variable))
            if not is_own(node):
                return None
            if node not in numbers:
                numbers[node] = len(nodes)
                nodes.append(node)
            return numbers[node], result

        for edge, result_edge in result_edges.items():
            if isinstance(edge, tuple) and isinstance(port := route(*edge), tuple):
                self._result_edges.setdefault(port, result_edge)
        # The list grows as the walk finds more.
        for node in nodes:
            self._routes.append([route(*edge) for edge in node.next_functions])
        for number, node in enumerate(nodes):
            node.register_prehook(guarded(partial(self._before, number)))
            if node.name() == "NativeLayerNormBackward0":
                node.register_hook(guarded(self._note_layer_norm))
            node.register_hook(guarded(partial(self._after, number)))

    def _before(self, number: int, gradients: tuple[Tensor | None, ...]) -> None:
        if self._flow.task != torch_private.backward_id():
            self._flow = CallGradients(torch_private.backward_id())
        flow, ahead = self._flow, [number]
        while ahead:
            if (node := ahead.pop()) not in flow.reached:
                flow.reached.add(node)
                ahead += [port[0] for port in self._routes[node] if isinstance(port, tuple)]
        with quietly():
            for result, gradient in enumerate(gradients):
                if gradient is not None:
                    self._receive(flow, (number, result), _wide(gradient))

    def _receive(self, flow: CallGradients, port: Port, total: Tensor) -> None:
        inner, rounding = flow.sent.pop(port, (0.0, 0.0))
        outer = total.sub_(inner)
        if (result_edge := self._result_edges.get(port)) is None:
            flow.leaked = flow.leaked or bool(torch.linalg.vector_norm(outer) > rounding)
        else:
            flow.incoming[result_edge.slot] = result_edge.of_result(outer) + flow.incoming.get(
                result_edge.slot, 0
            )

    def _note_layer_norm(self, gradients: Any, received: Any) -> None:
        # Torch's CPU kernel adds up its parameters' gradients row by row, in the input's dtype.
        if (rows := received[0]) is not None and rows.is_cpu and rows.element_size() < 4:
            for size in {gradient.numel() for gradient in gradients[1:] if gradient is not None}:
                self._flow.narrow_sums[size] = rows.numel() // size

    def _after(self, number: int, gradients: tuple[Tensor | None, ...], received: Any) -> None:
        flow = self._flow
        with quietly():
            for position, (route, gradient) in enumerate(
                zip(self._routes[number], gradients, strict=False)
            ):
                if gradient is None:
                    if isinstance(route, Source) and torch_private.gradient_is_wanted(position):
                        flow.outgoing.setdefault(route, None)
                elif route is not None:
                    self._send(flow, route, gradient)
        flow.n_done += 1
        if flow.n_done == len(flow.reached):
            self._flow = CallGradients(-1)
            self._done(flow)

    def _send(self, flow: CallGradients, route: Source | Port, gradient: Tensor) -> None:
        wide, info = _wide(gradient), torch.finfo(gradient.dtype)
        flow.dtypes.add(gradient.dtype.to_real())
        if isinstance(route, Source):
            earlier = flow.outgoing.get(route)
            flow.outgoing[route] = wide if earlier is None else earlier + wide
        else:
            inner, rounding = flow.sent.get(route, (0.0, 0.0))
            wide += inner
            flow.sent[route] = (wide, rounding + info.eps * torch.linalg.vector_norm(wide))


def _wide(gradient: Tensor) -> Tensor:
    return local_values(gradient).detach().to_dense().to(widest(gradient.dtype), copy=True)
