"""The `timing` probe: one row a step, with its phases' times, its batch's size and the memory."""

import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Found
from distprobe.probe.model.layouts import Layout
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.rows import Item, Step
from distprobe.probe.progress.clocks import CudaClock, HostClock, StepClock
from distprobe.probe.progress.position import Position
from distprobe.probe.progress.resources import HostUse, device_columns
from distprobe.probe.progress.timeline import Timeline
from distprobe.probe.progress.waits import watch_waits
from distprobe.probe.step.catalog import Catalog

KIND = "timing"
# How many steps may wait for the device. The oldest of more gets a row without its times.
MAX_PENDING = 256
# On a GPU each wait costs two events. Steps with more waits take turns to have theirs timed.
WAITS_A_STEP = 128
LEAST_RANKS_TO_WAIT = 2
_LOSSES_FOLLOWED = 64
_LINES_KEPT = 64


class Timing:
    """It exists while the probe is selected on this rank. `Progress` tells it what the job does."""

    def __init__(self, output: RankOutput, catalog: Catalog, position: Position) -> None:
        self._output, self._catalog, self._position = output, catalog, position
        self._errors = output.errors
        self._clock: StepClock | None = HostClock()
        self._host = HostUse()
        self.timeline: Timeline | None = None
        # The steps that have ended and have no row yet, each with the columns known so far.
        self._pending: deque[tuple[Step, Timeline | None, dict[str, Any]]] = deque()
        self._batch: dict[str, int] = {}
        self._lines: deque[tuple[str, str]] = deque(maxlen=_LINES_KEPT)
        self._losses: deque[weakref.ref[Tensor]] = deque(maxlen=_LOSSES_FOLLOWED)
        self._layout = Layout()
        self._like = torch.empty((), dtype=torch.float64, device="meta")
        self._several_ranks = output.launch.world_size >= LEAST_RANKS_TO_WAIT
        self._interrupt = self._errors.guarded("time a step", self._interrupt_now)
        self._resume = self._errors.guarded("time a step", Timeline.resume)
        waiting = self._waiting if self._several_ranks else None
        self._unpatch = watch_waits(self._loading, waiting, self._missing)

    def _missing(self, target: str) -> None:
        self._errors.warn(target, f"this torch has no {target}, so timing cannot set it apart")

    def plan(self) -> None:
        """The models have changed."""
        if (model := self._catalog.first) is not None and model.outermost is not None:
            self._layout = model.topology.local
            if (weight := next(model.outermost.parameters(), None)) is not None:
                self._runs_on(weight.device)

    def _runs_on(self, device: torch.device) -> None:
        """Weights may be offloaded and batches moved late, so any sign of a device counts."""
        if device.type in ("cpu", "meta") or not isinstance(self._clock, HostClock):
            return
        self.timeline = self._clock = None
        if device.type == "cuda":
            self._clock = CudaClock(device, self._cuda_failed)
        else:
            self._errors.warn("timing device", f"timing has no clock for {device.type} devices")

    def _cuda_failed(self, reason: str) -> None:
        self._errors.warn("timing cuda", f"timing stops using the GPU, which reports: {reason}")

    def _selects(self, number: int) -> bool:
        selection = self._catalog.planned.get(KIND)
        return selection is not None and number in selection.steps

    # Within a step

    def step_runs(self, number: int) -> None:
        """Time the rest of a step whose start was missed, as the job's first is."""
        if self.timeline is None and self._clock is not None and self._selects(number):
            self._clock.follow_stream()
            self._host.restart()
            self.timeline = Timeline(self._clock, "forward")

    def count(self, arguments: Found) -> None:
        """Add the batch of one forward pass, judging by its first tensor with a dimension."""
        batch = next((t for _, t in arguments if t.dim() and not t.is_nested), None)
        if batch is None:
            return
        self._runs_on(batch.device)
        sizes = {"samples": batch.shape[0]}
        if batch.dim() == (3 if batch.is_floating_point() else 2):
            sizes["tokens"] = batch.shape[0] * batch.shape[1]
        for key, size in sizes.items():
            self._batch[key] = self._batch.get(key, 0) + size

    def backward_starts(self, root: Any) -> Callable[[], None] | None:
        """Returns what to call once the backward pass from the tensor `root` is over."""
        if not isinstance(root, Tensor) or root.grad_fn is None or self.timeline is None:
            return None
        if root.numel() == 1:
            self._losses.append(weakref.ref(root))
        if not self._several_ranks or torch_private.compiles_backward():
            return None
        # DDP and FSDP wait for their reductions in callbacks that run when the graph is done.
        # Ours is queued before theirs, so it parts this rank's own work from that wait.
        done = partial(self._interrupt, "wait")
        hook = root.grad_fn.register_prehook(lambda _: torch_private.when_graph_is_done(done))
        remove: Callable[[], None] = hook.remove
        return remove

    def sampled(self, phase: str, line: str) -> None:
        """The watchdog's thread has found the job at this line."""
        timeline = self.timeline
        if timeline is not None and timeline.interruption != "wait":
            self._lines.append((phase, line))

    def _interrupt_now(self, label: str) -> Timeline | None:
        timeline = self.timeline
        # A thread that prefetches or saves does not hold the step up.
        if timeline and (get_ident() == self._position.thread or torch_private.in_backward()):
            if not self._output.recorder.forked and timeline.interrupt(label):
                return timeline
        return None

    def _during(self, label: str, original: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        timeline = self._interrupt(label)
        try:
            return original(*args, **kwargs)
        finally:
            if timeline is not None:
                self._resume(timeline)

    def _loading(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._during("loader", original, args, kwargs)

    def _waiting(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self._during("wait", original, args, kwargs)

    # The end of a step

    def step_ended(self, step: Step, next_number: int) -> None:
        timeline, self.timeline = self.timeline, None
        batch, self._batch = self._batch, {}
        lines, self._lines = self._lines.copy(), deque(maxlen=_LINES_KEPT)
        end = timeline.end() if timeline else None
        if selected := self._selects(step.number):
            columns: dict[str, Any] = {**batch, **self._host.columns()}
            columns["live_losses"] = sum(loss() is not None for loss in self._losses)
            if lines:
                columns["sampled_phase"], columns["sampled_line"] = max(lines, key=lines.count)
            if isinstance(self._clock, CudaClock):
                columns |= self._clock.call(device_columns, self._clock.device) or {}
            self._pending.append((step, timeline, columns))
        if self._clock is not None and self._selects(next_number):
            if not selected:
                self._host.restart()
            if end is None:
                self._clock.follow_stream()
                end = self._clock.mark()
            n_waits = timeline.n_waits if timeline and isinstance(self._clock, CudaClock) else 0
            turn = 1 << (n_waits // WAITS_A_STEP).bit_length()
            if end is not None:
                self.timeline = Timeline(self._clock, "data", end, next_number % turn == 0)
        self._write(keep=MAX_PENDING)

    def _write(self, keep: int) -> None:
        """Give a row to each step that the device has finished, and to all but the last `keep`."""
        while self._pending:
            step, timeline, columns = self._pending[0]
            if timeline is not None and timeline.is_ready:
                columns |= timeline.columns()
                # The last mark is the next step's first.
                timeline.clock.recycle([mark for mark in timeline.marks[:-1] if mark is not None])
            elif timeline is not None and len(self._pending) <= keep:
                return
            self._pending.popleft()
            item = Item("step", None, self._layout, like=self._like, extra=columns)
            self._output.recorder.record(step, KIND, [item])

    def close(self) -> None:
        self._unpatch()
        self._host.close()
        self.timeline = None
        self._write(keep=0)


torch_private.skip_own_frame(Timing._during)
