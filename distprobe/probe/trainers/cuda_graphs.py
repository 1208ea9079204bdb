"""CUDA graphs: notes what of a step the job captures, and reports that at each replay."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from distprobe.probe import torch_private
from distprobe.probe.graph_capture import CAPTURE
from distprobe.probe.model.layouts import local_values
from distprobe.probe.model.optimizers import innermost
from distprobe.probe.patching import patch
from distprobe.probe.step.events import TrainerEvents
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching


@dataclass
class _Contents:
    """The parts of a step that one graph holds."""

    has_backward: bool = False
    # Each replay writes the losses to these tensors.
    losses: list[Tensor] = field(default_factory=list)
    # What a GradScaler last returned, and the loss that it was given.
    scaled: tuple[weakref.ref[Tensor], Tensor] | None = None
    optimizers: list[weakref.ref[Any]] = field(default_factory=list)
    # The addresses of the gradients that still hold what was applied when a replay ends.
    gradients: set[int] = field(default_factory=set)

    def scale(self, original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
        product = original(scaler, outputs)
        if product is not outputs and isinstance(outputs, Tensor):
            self.scaled = weakref.ref(product), outputs.detach()
        return product

    def backward(self, original: Callable[..., Any], tensors: Any, *args: Any, **keys: Any) -> Any:
        self.has_backward = True
        if isinstance(tensors, Tensor) and tensors.numel() == 1 and not torch_private.in_backward():
            if self.scaled is None:
                self.losses.append(tensors.detach())
            elif self.scaled[0]() is tensors:
                self.losses.append(self.scaled[1])
        return original(tensors, *args, **keys)

    def stepped(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if (reference := weakref.ref(innermost(optimizer))) not in self.optimizers:
            self.optimizers.append(reference)
        # Whether a fused step leaves the gradients scaled depends on whether they overflowed.
        if self.scaled is None:
            self.gradients |= _addresses(optimizer)

    def zero_grad(self, original: Callable[..., Any], owner: Any, *args: Any, **keys: Any) -> Any:
        self.gradients -= _addresses(owner)
        return original(owner, *args, **keys)


def _addresses(owner: Any) -> set[int]:
    """Where the dense gradients of a module or an optimizer lie."""
    if isinstance(owner, nn.Module):
        parameters = list(owner.parameters())
    else:
        parameters = [p for group in owner.param_groups for p in group["params"]]
    gradients = (local_values(p.grad) for p in parameters if p.grad is not None)
    return {gradient.data_ptr() for gradient in gradients if gradient.layout is torch.strided}


class CudaGraphs(Adapter):
    name = "CUDA graphs"

    def __init__(self, events: TrainerEvents, rank: int) -> None:
        super().__init__(events, rank)
        self._contents: weakref.WeakKeyDictionary[Any, _Contents] = weakref.WeakKeyDictionary()
        self._while_capturing = self.installed.enter_context(ExitStack())
        # Watchers would not do, since they are passed over during a capture like any hook.
        graph = torch.cuda.CUDAGraph
        self.installed.callback(patch(graph, "capture_begin", self._capture_begin))
        self.installed.callback(patch(graph, "capture_end", self._capture_end))
        self.installed.callback(patch(*torch_private.graphed_callables_hook_check()))

    def watchers(self) -> Mapping[Target, Watcher]:
        return {(torch.cuda.CUDAGraph, "replay"): self._replay}

    def _capture_begin(
        self, original: Callable[..., None], graph: Any, *args: Any, **keys: Any
    ) -> None:
        original(graph, *args, **keys)
        contents = self._contents[graph] = _Contents()
        CAPTURE.graphs.add(id(graph))
        CAPTURE.missed.clear()
        # Closing the probe undoes these too, in case the capture never ends.
        undo = self._while_capturing.callback
        undo(CAPTURE.graphs.discard, id(graph))
        undo(patch(torch.autograd, "backward", contents.backward))
        undo(patch(GradScaler, "scale", contents.scale))
        undo(patch(Optimizer, "zero_grad", contents.zero_grad))
        undo(patch(nn.Module, "zero_grad", contents.zero_grad))
        undo(register_optimizer_step_post_hook(contents.stepped).remove)

    def _capture_end(self, original: Callable[..., None], graph: Any) -> None:
        self._while_capturing.close()
        original(graph)
        if CAPTURE.missed and (contents := self._contents.get(graph)) is not None:
            whole_step = contents.has_backward and bool(contents.optimizers)
            self.events.graph_captured(contents.has_backward, whole_step)

    def _replay(self, graph: Any) -> Watching:
        contents, events = self._contents.get(graph), self.events
        if contents is None or not (contents.has_backward or contents.optimizers):
            return
        alive = (reference() for reference in contents.optimizers)
        optimizers = [each for each in alive if each is not None and events.counts(each)]
        events.graph_replays(optimizers)
        yield
        # With several optimizers, only the autograd graph could tell whose loss each one is.
        for loss in contents.losses if len(optimizers) < 2 else ():
            events.backward(loss, None, loss)
        for optimizer in optimizers:
            events.graph_updated(optimizer, contents.gradients)
