"""Leads one rank's probes through each step."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.collectors.activations import Activations
from distprobe.probe.collectors.fast_path import FastPath
from distprobe.probe.collectors.gradients import Gradients
from distprobe.probe.collectors.loss import BackwardLoss
from distprobe.probe.collectors.scopes import Scopes
from distprobe.probe.collectors.state import OptimizerState, Updates, Values
from distprobe.probe.collectors.stop_on_nan import StopOnNan
from distprobe.probe.model import zero
from distprobe.probe.model.inspection import least_precise
from distprobe.probe.model.optimizers import restored_steps
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.recorder import Held, without_collection
from distprobe.probe.output.rows import Item, Step
from distprobe.probe.rerun.reference import Reference
from distprobe.probe.settings import Settings
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock
from distprobe.probe.step.collector import Collector, Update
from distprobe.probe.step.forwards import ForwardTracker
from distprobe.probe.step.optimizer_watch import OptimizerWatch
from distprobe.probe.step.steering import Steering

# In the order in which they act at each moment of a step.
COLLECTORS: tuple[type[Collector], ...] = (
    Values,
    Activations,
    BackwardLoss,
    Gradients,
    StopOnNan,
    Updates,
    OptimizerState,
    Reference,
    FastPath,
)


class Session:
    def __init__(self, settings: Settings, output: RankOutput, discovering: bool) -> None:
        self.settings = settings
        self.output = output
        self.errors = output.errors
        self.catalog = Catalog(settings, output, discovering, self._renew_hooks)
        # A job that never calls `log` has the loss that its model returns logged for it.
        self.logs_losses = discovering
        self.clock = Clock()
        # The kinds of row that the current step captures.
        self.kinds: frozenset[str] = frozenset()
        # The scale of this step's gradients, if the step is captured and has one.
        self.loss_scale: float | Tensor | None = None
        # Whether the shared steps and ranks, which scopes go by, take the current step.
        self.selected = False
        self._by_hand = False
        self._updates: list[Update] = []
        self._captured: set[str] = set()
        self.passes = ForwardTracker(self)
        self.scopes = Scopes(self)
        self.collectors = [self.passes, self.scopes, *(collector(self) for collector in COLLECTORS)]
        self.watch = OptimizerWatch(self, self.errors)
        self._steering = Steering(self)
        output.writer.chore = self._steering.poll

    def _renew_hooks(self) -> None:
        for collector in self.collectors:
            collector.plan()
            collector.prepare(self.kinds if self.clock.running else frozenset(self.catalog.planned))

    def weights(self, kind: str) -> list[Weight]:
        """The parameters or buffers that get a row of this kind in this step."""
        return self.catalog.weights(kind) if kind in self.kinds else []

    # Rows

    def record(self, kind: str, items: Sequence[Item], keep: tuple[str, ...] | None = None) -> None:
        if items:
            keep = self.catalog.copies(kind) if keep is None else keep
            self.output.recorder.record(self.current_step(), kind, items, keep)

    def hold(self, kind: str, items: Sequence[Item]) -> Held:
        return self.output.recorder.hold(kind, items, self.catalog.copies(kind))

    def release(self, kind: str, held: Held) -> None:
        self.output.recorder.release(self.current_step(), kind, held)

    def computes_in(self, dtype: torch.dtype | None) -> None:
        step = self.current_step()
        if step.compute_dtype != dtype:
            step.compute_dtype = least_precise(step.compute_dtype, dtype)

    def scaled(self, scale: Tensor) -> None:
        if self.catalog.models and self.begin() and (self.kinds or self.selected):
            self.loss_scale = float(scale) if scale.is_cpu else scale.clone()
            self.current_step().loss_scale = self.loss_scale

    # The course of a step

    def current_step(self) -> Step:
        return self.clock.step or self.clock.advance(self._first_number())

    def _first_number(self) -> int:
        known = [self.settings.start_step, self.clock.announced]
        known += map(restored_steps, self.catalog.optimizers)
        number = next((number for number in known if number is not None), None)
        if number is None and self.output.record.attempt > 0:
            self.errors.warn(
                "start",
                f"attempt {self.output.record.attempt} counts its steps from 0, since no optimizer "
                "state was restored; if the job resumed, set start_step",
            )
        self.clock.announced = None
        self.output.record.first_step = number or 0
        return number or 0

    def advance(self) -> None:
        """Leave the step that has ended."""
        self._tell("end")
        self.kinds, self.selected, self.loss_scale = frozenset(), False, None
        announced, self.clock.announced = self.clock.announced, None
        # A trainer's count can stand still over a skipped step, and rows must stay apart.
        self.clock.advance(max(self.current_step().number + 1, announced or 0))

    def begin(self) -> bool:
        """Make sure that a step is under way. False in a forked child, which captures nothing."""
        if self.clock.running:
            return True
        if self.output.recorder.forked:
            return False
        if self.clock.ended:
            self.advance()
        self.catalog.resurvey()
        self.errors.raise_deferred()
        number = self.current_step().number
        self._take_switches(number)
        self.kinds, self.selected = self.catalog.kinds_at(number), self.catalog.selects(number)
        self._captured |= self.kinds
        self.clock.running = True
        for model in self.catalog.models if self.kinds else ():
            self.computes_in(model.compute_dtype)
            if scale := zero.loss_scale(model.engine):
                self.loss_scale = self.current_step().loss_scale = scale
        for collector in self.collectors:
            collector.prepare(self.kinds)
        self._tell("begin")
        return True

    def is_idle(self) -> bool:
        """Whether a forward is under way in a step that captures nothing."""
        return not (self.kinds or self.selected) and self.clock.running and self.passes.under_way

    def _take_switches(self, step: int) -> None:
        switches, record = self._steering.switches, self.output.record
        while switches and switches[0].step <= step:
            switch = switches.popleft()
            if switch.step < step:
                late = f"steer was meant for step {switch.step}, and took effect here at {step}"
                self.errors.warn(f"steer {step}", late)
            record.earlier_plans.append({"until": step, "plan": record.plan})
            self.catalog.select(switch.selections, switch.shared)
            self.output.writer.flush_soon()

    def _tell(self, moment: str, *args: Any) -> None:
        if not (self.kinds or self.selected):
            return
        with without_collection():
            for collector in self.collectors:
                try:
                    getattr(collector, moment)(*args)
                except Exception as error:
                    self.errors.report(f"capture {type(collector).__name__.lower()}", error)

    def counts(self, optimizer: Any) -> bool:
        """Whether this optimizer's step is one of ours."""
        if self.output.recorder.forked or not self.catalog.models:
            return False
        if not self.clock.running and torch_private.in_state_initialisation():
            return False
        return optimizer in self.catalog.optimizers or (
            not self._by_hand and self.catalog.adopt(optimizer)
        )

    def before_update(self, optimizer: Any, still_scaled: bool) -> None:
        if self.clock.has_stepped(optimizer):
            self.finish()
        self.begin()
        self.clock.stepping(optimizer)
        self._updates = []
        if self.kinds:
            *owned, rest = self.catalog.updates(self.loss_scale)
            scale = self.loss_scale if still_scaled else None
            self._updates = [replace(u, scale=scale) for u in owned if u.optimizer is optimizer]
            self._updates += [] if self.clock.awaits(self.catalog.optimizers) else [rest]
        for update in self._updates:
            self._tell("before_update", update)

    def after_update(self, optimizer: Any) -> None:
        updates, self._updates = self._updates, []
        for update in updates:
            self._tell("after_update", update)
        if self.clock.running and not self.clock.awaits(self.catalog.optimizers):
            self.finish()

    def finish(self) -> None:
        number = self.current_step().number
        self.passes.step_finished()
        self.clock.finish()
        self.output.record.last_step = number
        self.output.writer.step_ended()
        for collector in self.collectors:
            collector.prepare(self.catalog.kinds_at(number + 1))

    def end_by_hand(self) -> None:
        """End the step, unless an optimizer just has."""
        if not self.clock.ended:
            self._by_hand = self._by_hand or not self.catalog.optimizers
            self.begin()
            for update in self.catalog.updates(self.loss_scale) if self.kinds else ():
                if not self.clock.has_stepped(update.optimizer):
                    self._tell("before_update", update)
            self.finish()
        self.advance()

    def close(self, warn: bool) -> None:
        self.watch.close()
        try:
            if self.clock.ended:
                self._tell("end")
        finally:
            for collector in self.collectors:
                collector.close()
        if warn:
            self._warn_of_silence()
        self.kinds = frozenset()

    def _warn_of_silence(self) -> None:
        if not self.clock.has_ended:
            if self.clock.running and not self.catalog.optimizers:
                self.errors.warn(
                    "no step", "no step ended; pass the optimizer, or call probe.step()"
                )
            return
        record = self.output.record
        for kind, selection in self.catalog.planned.items():
            if kind not in self._captured:
                self.errors.warn(
                    f"steps {selection.steps}",
                    f"steps={selection.steps} selects none of the steps that ran, "
                    f"{record.first_step}-{record.last_step}",
                )
            elif self.catalog.names(kind) and kind not in self.output.recorder.kinds:
                # Modules are warned of by name, and an optimizer may have no state.
                if kind not in ("activation", "optimizer_state"):
                    self.errors.warn(kind, f"the {selection.probe} probe never saw a tensor")
