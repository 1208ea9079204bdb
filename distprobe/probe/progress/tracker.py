"""Follows a rank through the phases of every step, selected or not."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.errors import cause_of
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, Wanted, arguments
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.patching import patch, patch_on_import
from distprobe.probe.progress.position import Position
from distprobe.probe.progress.snapshot import Snapshots
from distprobe.probe.progress.timing import KIND, Timing
from distprobe.probe.progress.waits import FSDP2
from distprobe.probe.progress.watchdog import Watchdog
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock

_NO_UNITS = "with this release of torch, a hang's finding cannot name a skipped FSDP2 unit"


class Progress:
    """Keeps the rank's `Position`, and tells the timing probe of each phase if that is selected."""

    def __init__(self, output: RankOutput, catalog: Catalog, clock: Clock) -> None:
        self._output, self._catalog, self._clock = output, catalog, clock
        self.position = Position()
        self._timing: Timing | None = None
        self._watchdog: Watchdog | None = None
        self._ended: float | None = None
        self._hooks = HookSet()
        # The models that have trained in training mode, so that eval mode means evaluation.
        self._seen_training: set[str] = set()
        self._guarded = partial(output.errors.guarded, "time a step")
        self._before_backward = self._guarded(self._backward_starts)
        self._after_backward = self._guarded(self._backward_ends)
        self.enter = self._guarded(self._enter)
        self.step_ended = self._guarded(self._step_ended)
        self._installed = ExitStack()
        self._installed.callback(patch(torch.autograd, "backward", self._backward))
        self._installed.callback(patch(torch.cuda.CUDAGraph, "replay", self._replay))

    def watch_for_stalls(self, seconds: float) -> None:
        output = self._output
        snapshots = Snapshots(self.position, self._catalog, self._clock, output.errors)
        self._watchdog = Watchdog(output, self.position, snapshots, seconds)
        if output.launch.world_size > 1:
            missing = partial(output.errors.warn, message=_NO_UNITS)
            self._installed.callback(patch_on_import(f"{FSDP2}.pre_forward", self._unit, missing))

    def stop_watching(self, error: BaseException | None) -> None:
        """The probe closes, because of `error` if there is one."""
        watchdog, self._watchdog = self._watchdog, None
        if watchdog is not None:
            # A single rank's record has the traceback, and nobody waits for it.
            shared = self._output.launch.world_size > 1 and not isinstance(error, ConfigError)
            watchdog.close(cause_of(error) if shared and error is not None else None)

    def _unit(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.position.units.extend(map(id, args[1:2]))
        return original(*args, **kwargs)

    def plan(self) -> None:
        """The models or the selection have changed."""
        if KIND in self._catalog.planned:
            self._timing = self._timing or Timing(self._output, self._catalog, self.position)
            self._timing.plan()
        else:
            self._stop_timing()
        if self._watchdog is not None:
            self._watchdog.sampled = self._timing.sampled if self._timing else None
        hooks: Wanted = {}
        for key, model in self._catalog.models.items():
            # A wrapper's hooks run even if the model inside it is compiled.
            for module in (model.root, model.outermost):
                if module is None:
                    continue
                outermost = module is model.outermost
                hook = partial(ModuleHook, module, eager_only=True)
                called = self._guarded(partial(self._called, key, outermost))
                hooks[module, (key, outermost)] = partial(
                    hook, called, arguments, before=True, prepend=True
                )
                if self._timing:
                    hooks[module, "exit"] = partial(hook, self._guarded(self._returned))
        self._hooks.renew(hooks)

    def _enter(self, phase: str) -> None:
        position, timing = self.position, self._timing
        position.phase, position.moved, position.thread = phase, time.monotonic(), get_ident()
        if timing is None or self._output.recorder.forked:
            return
        if timing.timeline is not None:
            timing.timeline.enter(phase)
        elif self._clock.running and phase == "forward":
            timing.step_runs(self._clock.step.number)

    def _called(self, key: str, outermost: bool, call: Call, found: Callable[[], Found]) -> None:
        self.position.moved = time.monotonic()
        if torch_private.in_backward() or self._output.recorder.forked:
            return
        timing, catalog = self._timing, self._catalog
        if (model := catalog.models.get(key)) is None:
            return
        if model.training and call.grad_enabled:
            self._seen_training.add(key)
        if call.grad_enabled and (model.training or key not in self._seen_training):
            first = min(catalog.trained - catalog.resting, default=key)
            if timing and outermost and key == first:
                timing.count(found())
            self._enter("forward")
        elif timing and timing.timeline and key in catalog.trained:
            timing.timeline.evaluation_starts()

    def _returned(self, call: Call, found: Any) -> None:
        if self._timing and self._timing.timeline and not self._output.recorder.forked:
            self._timing.timeline.evaluation_ends()

    def _backward_starts(self, tensors: Any) -> ExitStack | None:
        # Reentrant checkpointing nests backward passes.
        if torch_private.in_backward():
            return None
        self._enter("backward")
        undo = ExitStack()
        root = tensors[0] if isinstance(tensors, list | tuple) and tensors else tensors
        if self._timing and (remove := self._timing.backward_starts(root)):
            undo.callback(remove)
        return undo

    def _backward_ends(self, undo: ExitStack, returned: bool) -> None:
        undo.close()
        if returned:
            self._enter("data")

    def _backward(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        undo, returned = self._before_backward(args[0] if args else kwargs.get("tensors")), False
        try:
            result, returned = original(*args, **kwargs), True
        finally:
            if undo is not None:
                self._after_backward(undo, returned)
        return result

    def _step_ended(self) -> None:
        position, now = self.position, time.monotonic()
        if self._ended is not None:
            position.durations.append(now - self._ended)
        position.phase, position.moved, self._ended = "data", now, now
        position.units.clear()
        if self._timing is not None:
            self._timing.step_ended(self._clock.step, self._clock.next_number)

    def _replay(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # No hook runs in a replay, as of an evaluation.
        self.position.moved = time.monotonic()
        return original(*args, **kwargs)

    def _stop_timing(self) -> None:
        timing, self._timing = self._timing, None
        if timing is not None:
            timing.close()

    def close(self) -> None:
        self._hooks.renew({})
        self._installed.close()
        try:
            self._stop_timing()
        except Exception as error:
            self._output.errors.report("time a step", error)
