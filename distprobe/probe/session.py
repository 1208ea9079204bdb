"""Builds one rank's parts, and leads them through each step."""

from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.collectors.activations import Activations
from distprobe.probe.collectors.fast_path import FastPath
from distprobe.probe.collectors.gradients import Gradients
from distprobe.probe.collectors.inputs import record_inputs
from distprobe.probe.collectors.scopes import Scopes
from distprobe.probe.collectors.state import OptimizerState
from distprobe.probe.collectors.stop_on_nan import StopOnNan
from distprobe.probe.collectors.updates import Updates
from distprobe.probe.collectors.values import Values
from distprobe.probe.hooks.modules import Found
from distprobe.probe.model.inspection import Model, least_precise
from distprobe.probe.model.optimizers import restored_steps
from distprobe.probe.model.surroundings import ModuleRegistry
from distprobe.probe.operators.collector import Operators
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.recorder import quietly, without_collection
from distprobe.probe.preflight.collector import Preflight
from distprobe.probe.progress.tracker import Progress
from distprobe.probe.rerun.reference import Reference
from distprobe.probe.samples.collector import Samples
from distprobe.probe.settings import Settings
from distprobe.probe.setup.observer import Setup
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock, Phase
from distprobe.probe.step.collector import Collector, Context
from distprobe.probe.step.forwards import ForwardTracker
from distprobe.probe.step.losses import Losses
from distprobe.probe.step.pulse import Pulse
from distprobe.probe.step.ration import Ration
from distprobe.probe.step.sink import RowSink
from distprobe.probe.step.steering import Steering
from distprobe.probe.step.update import Update
from distprobe.stats.transfer import number_to_host

# In the order in which they act at each moment of a step.
COLLECTORS: tuple[type[Collector], ...] = (
    Values,
    Activations,
    Gradients,
    StopOnNan,
    Updates,
    OptimizerState,
    Reference,
    FastPath,
    Preflight,
    Operators,
    Samples,
)
# The kinds that `monitor` captures on every step.
_PULSE = {"pulse", "sample"}
# Comparing a model with its last inspection takes as long as the pulse, so a step that has nothing
# else does it only this seldom.
_PULSE_CHECKS = 16


class Session:
    def __init__(
        self, settings: Settings, output: RankOutput, registry: ModuleRegistry, discovering: bool
    ) -> None:
        self.settings, self.output, self.errors = settings, output, output.errors
        record = output.record
        self.clock = clock = Clock(self._first_number)
        self.catalog = catalog = Catalog(
            settings, output.launch, record, registry, discovering, self._renew_hooks
        )
        self.rows = rows = RowSink(output, clock, catalog)
        self.forwards = ForwardTracker(catalog, clock, self.errors, self)
        self.losses = Losses(catalog, clock, rows, record, self.errors, settings.keys.log_backward)
        self.pulse = Pulse(catalog, clock, output.recorder, self.errors)
        self._read_gradients = self.errors.guarded("take the pulse", self.pulse.before_update)
        self._end_pulse = self.errors.guarded("take the pulse", self.pulse.step_ended)
        self.progress = Progress(output, catalog, clock)
        self.setup = Setup(output, catalog, clock)
        self._context = Context(
            settings=settings,
            catalog=catalog,
            clock=clock,
            rows=rows,
            pulse=self.pulse,
            errors=self.errors,
            begin=self.begin,
            in_step=self.forwards.in_step,
            is_idle=self._is_idle,
        )
        self.scopes = Scopes(self._context)
        self._collectors = [self.scopes, *(collector(self._context) for collector in COLLECTORS)]
        self._always_on = [collector for collector in self._collectors if collector.every_step]
        self._steering = Steering(settings, output, catalog, clock)
        self._ration = Ration(record, self.errors)
        output.writer.chore = self._steering.poll
        # Whether the job ends its steps with `probe.step()`, and has no optimizer that we know.
        self._by_hand = False
        # The scale of a trainer that has a scaler of its own, for the coming step.
        self._trainers_scale: float | None = None
        self._updates: list[Update] = []
        # The keys of the models that have joined this step, and of those that ran or were updated.
        self._joined: set[str] = set()
        self._used: set[str] = set()
        self._captured: set[str] = set()

    def _renew_hooks(self) -> None:
        self.forwards.plan()
        self.progress.plan()
        self.pulse.plan()
        self.setup.plan()
        kinds = self.clock.kinds if self.clock.running else frozenset(self.catalog.planned)
        for collector in self._collectors:
            collector.plan()
            collector.prepare(kinds)

    @property
    def _listening(self) -> list[Collector]:
        return self._collectors if self.clock.captured else self._always_on

    def _tell(self, act: Callable[[Collector], None]) -> None:
        if collectors := self._listening:
            with without_collection():
                for collector in collectors:
                    try:
                        act(collector)
                    except Exception as error:
                        self.errors.report(f"capture {type(collector).__name__.lower()}", error)

    # The start of a step

    def _first_number(self, announced: int | None) -> int:
        known = [self.settings.start_step, announced]
        number = next((number for number in known if number is not None), None)
        if number is None:
            restored = map(restored_steps, self.catalog.optimizers)
            number = next((number for number in restored if number is not None), None)
        if number is None and self.output.record.attempt > 0:
            self.errors.warn(
                "start",
                f"attempt {self.output.record.attempt} counts its steps from 0, since no optimizer "
                "state was restored; if the job resumed, set start_step",
            )
        self.output.record.first_step = number or 0
        return number or 0

    def announce(self, number: int, loss_scale: float | None) -> None:
        """A trainer says which step comes next. An explicit `start_step` overrides its count."""
        clock = self.clock
        if self.settings.start_step is None and clock.announce(number):
            if clock.stepped:
                self._end()
            elif clock.phase is not Phase.ENDED:
                # What ran so far was no step of the trainer's, or one that it gave up.
                self.advance()
                if not clock.n_ended:
                    self.output.record.first_step = number
        if loss_scale is not None and clock.running:
            self.scaled(loss_scale)
        elif loss_scale is not None:
            self._trainers_scale = loss_scale

    def advance(self) -> None:
        """Leave the current step for the next."""
        self._leave()
        self.clock.advance()

    def _leave(self) -> None:
        self._tell(lambda collector: collector.end())
        self.losses.write()

    def begin(self) -> bool:
        """Make sure that a step is running. False in a forked child, which captures nothing."""
        clock, catalog = self.clock, self.catalog
        if clock.running:
            return True
        if self.output.recorder.forked:
            return False
        if clock.phase is Phase.ENDED:
            self.advance()
        self.errors.raise_deferred()
        number = clock.step.number
        self._steering.switch(number)
        kinds = self._ration.grant(number, catalog.kinds_at(number))
        selected = catalog.selects(number)
        thorough = kinds - _PULSE or self._always_on or (kinds and number % _PULSE_CHECKS == 0)
        if catalog.refresh(thorough=bool(thorough)):
            # The model may have been cast since the step before.
            clock.step.compute_dtype = None
        clock.begin(kinds, selected)
        self._captured |= kinds
        self._joined, self._used = set(), set()
        if self._trainers_scale is not None:
            self.scaled(self._trainers_scale)
            self._trainers_scale = None
        for collector in self._collectors:
            collector.prepare(kinds)
        self._tell(lambda collector: collector.begin())
        self.setup.begin()
        for key in list(catalog.models):
            if key not in catalog.resting:
                self._join(key)
        return True

    def _join(self, key: str) -> None:
        model = self.catalog.models.get(key)
        if self.clock.kinds and model is not None and key not in self._joined:
            self._joined.add(key)
            self.computes_in(model.compute_dtype)
            self._tell(lambda collector: collector.join(model))

    def training_pass(self, key: str) -> bool:
        """A model runs as part of a step. Returns whether a step is running now."""
        if running := self._takes_part(key):
            self.progress.enter("forward")
        return running

    def _takes_part(self, key: str) -> bool:
        if not self.begin():
            return False
        self._used.add(key)
        self.catalog.resting.discard(key)
        self._join(key)
        return True

    # The passes

    def _is_idle(self) -> bool:
        clock = self.clock
        return not (clock.kinds or clock.selected) and clock.running and self.forwards.under_way

    def computes_in(self, dtype: torch.dtype | None) -> None:
        step = self.clock.step
        if step.compute_dtype != dtype:
            step.compute_dtype = least_precise(step.compute_dtype, dtype)

    def inputs(self, model: Model, found: Found) -> None:
        record_inputs(self._context, model, found)
        self.setup.inputs(model, found)

    def scaled(self, scale: float | Tensor) -> None:
        clock = self.clock
        if not (self.catalog.models and self.begin()):
            return
        if clock.captured:
            if isinstance(scale, Tensor) and not scale.is_cpu:
                with quietly():
                    scale, clock.step.loss_scale = scale.clone(), number_to_host(scale)
            else:
                scale = clock.step.loss_scale = float(scale)
        clock.loss_scale = scale

    def backward(self, loss: Tensor, inputs: Any, unscaled: Tensor | None) -> None:
        """A backward pass is about to start from `loss`."""
        clock, catalog = self.clock, self.catalog
        clock.updated()
        self.pulse.backward_starts()
        if not clock.running and catalog.models and self.losses.wanted:
            # No hook sees the forward pass of a compiled or scripted model.
            number = clock.next_number if clock.phase is Phase.ENDED else clock.step.number
            if catalog.kinds_at(number) and self.losses.reaches_a_model(loss, inputs):
                self.begin()
        if clock.running:
            self.losses.from_backward(loss, inputs, unscaled)
            self._tell(lambda collector: collector.backward(loss))
        if not inputs:
            self.setup.backward(loss)

    def reduced(self, optimizer: Any) -> None:
        if self.clock.running:
            self._tell(lambda collector: collector.reduced(optimizer))
            self.pulse.reduced(optimizer)

    # The update

    def counts(self, optimizer: Any) -> bool:
        """Whether this optimizer's step is one of ours."""
        if self.output.recorder.forked or not self.catalog.models:
            return False
        if not self.clock.running and torch_private.in_state_initialisation():
            return False
        if optimizer in self.catalog.optimizers:
            return True
        if not self._by_hand and self.catalog.adopt(optimizer):
            return True
        self.losses.other_optimizer(optimizer)
        self.setup.others_train = True
        return False

    def before_replay(self, optimizers: list[Any]) -> None:
        """A CUDA graph is about to run a backward pass, the steps of `optimizers`, or both."""
        if any(map(self.clock.has_stepped, optimizers)):
            self._end()
        if self.catalog.models and self.begin() and "update" in self.clock.kinds:
            for optimizer in optimizers:
                self._before_replay(self.catalog.update(optimizer, None))

    def _before_replay(self, update: Update) -> None:
        self._tell(lambda collector: collector.before_replay(update))

    def before_update(
        self, optimizer: Any, still_scaled: bool, replayed: Container[int] | None = None
    ) -> None:
        clock, catalog = self.clock, self.catalog
        if clock.has_stepped(optimizer):
            self._end()
        self.begin()
        self.progress.enter("optimizer")
        for key in sorted(catalog.models_of(optimizer)):
            self._takes_part(key)
        clock.updating(optimizer)
        self.losses.applied_by(optimizer)
        self._updates = []
        scale = clock.loss_scale if still_scaled else None
        self._read_gradients(optimizer, scale, replayed)
        self.setup.before_update(optimizer, scale is not None)
        if clock.kinds - _PULSE or self._always_on:
            self._updates = [catalog.update(optimizer, scale)]
            if not clock.awaits(catalog.active_optimizers()):
                self._updates.append(catalog.update(None, clock.loss_scale, self._updates))
        if replayed is not None:
            self._updates = [replace(update, replayed=replayed) for update in self._updates]
        for update in self._updates:
            self._before(update)

    def _before(self, update: Update) -> None:
        self._tell(lambda collector: collector.before_update(update))

    def _after(self, update: Update) -> None:
        self._tell(lambda collector: collector.after_update(update))

    def applying(self, stepping: Container[int], factor: float) -> None:
        if update := next((u for u in self._updates if u.storage.in_parts), None):
            self._tell(lambda collector: collector.applying(update, stepping, factor))

    def after_update(self, optimizer: Any) -> None:
        updates, self._updates = self._updates, []
        for update in updates:
            self._after(update)
        self.clock.updated()
        if self.clock.running and not self.clock.awaits(self.catalog.active_optimizers()):
            self._end()
        else:
            self.progress.enter("data")

    # The end of a step

    def _end(self) -> None:
        self.forwards.step_ended()
        self._end_pulse()
        self.losses.step_ended()
        self.setup.step_is_over()
        self.catalog.rest(but=self._used)
        self.clock.end()
        self.progress.step_ended()
        self.output.record.last_step = self.clock.step.number
        self.output.writer.step_ended()
        kinds = self.catalog.kinds_at(self.clock.next_number)
        for collector in self._collectors:
            collector.prepare(kinds)

    def end_by_hand(self) -> None:
        """End the step, unless an optimizer just has."""
        clock = self.clock
        if clock.phase is not Phase.ENDED:
            self._by_hand = self._by_hand or not self.catalog.optimizers
            self.begin()
            if not clock.stepped:
                self.losses.applied_by(None)
            for update in self.catalog.updates(clock.loss_scale) if self._listening else ():
                if update.optimizer is None or not clock.has_stepped(update.optimizer):
                    self._before(update)
            self._end()
        self.advance()

    def close(self, warn: bool) -> None:
        self._updates = []
        self._ration.note()
        try:
            if self.clock.phase is Phase.ENDED:
                self._leave()
            else:
                # `stop_on_nan` may have ended the job in the middle of the update.
                self._end_pulse()
                self.losses.step_ended()
                self.losses.write()
        finally:
            self.forwards.close()
            self.progress.close()
            self.setup.close()
            for collector in self._collectors:
                collector.close()
        if warn:
            self._warn_of_silence()
        self.clock.kinds = frozenset()

    def _warn_of_silence(self) -> None:
        if not self.clock.n_ended:
            if self.clock.running and not self.catalog.optimizers:
                self.errors.warn(
                    "no step", "no step ended; pass the optimizer, or call probe.step()"
                )
            return
        record = self.output.record
        for kind, selection in self.catalog.planned.items():
            if kind == "setup":
                continue
            if kind not in self._captured | self.output.recorder.kinds:
                self.errors.warn(
                    f"steps {selection.steps}",
                    f"steps={selection.steps} selects none of the steps that ran, "
                    f"{record.first_step}-{record.last_step}",
                )
            elif self.catalog.names(kind) and kind not in self.output.recorder.kinds:
                # Modules are warned of by name, an optimizer may have no state, and a job may write
                # its own loss function.
                if kind not in ("activation", "optimizer_state", "sample"):
                    self.errors.warn(kind, f"the {selection.probe} probe never saw a tensor")
