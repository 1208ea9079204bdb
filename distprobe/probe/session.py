"""One rank's probing: holds the models and the selection, and leads the probes through a step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.format.ranges import parse_ranges
from distprobe.probe import torch_private, zero
from distprobe.probe.activations import Activations
from distprobe.probe.clock import Clock
from distprobe.probe.collector import Collector, Update
from distprobe.probe.fast_path import FastPath
from distprobe.probe.gradients import Gradients
from distprobe.probe.optimizers import Optimizers, held_by, restored_steps
from distprobe.probe.output import Output
from distprobe.probe.passes import Passes
from distprobe.probe.plan import match_patterns, require_matches
from distprobe.probe.recorder import Held, without_collection
from distprobe.probe.reference import Reference
from distprobe.probe.replay import StopOnNan
from distprobe.probe.rows import Item, Step
from distprobe.probe.scopes import Scopes
from distprobe.probe.settings import Settings
from distprobe.probe.state import OptimizerState, Updates, Values
from distprobe.probe.steering import Steering
from distprobe.probe.stepping import StepWatch
from distprobe.probe.surroundings import Surroundings, look_around
from distprobe.probe.survey import Model, lowest, survey
from distprobe.probe.weights import Weight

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
)


class Session:
    def __init__(self, settings: Settings, output: Output, discovering: bool) -> None:
        self.settings = settings
        self.output = output
        self.faults = output.faults
        self.selections = settings.selections
        # A job that never calls `log` has the loss that its model returns logged for it.
        self.logs_losses = discovering
        self.clock = Clock()
        self.optimizers = Optimizers()
        self.models: list[Model] = []
        # The indices of the models that an optimizer trains.
        self.trained: frozenset[int] = frozenset()
        # The selections that include this rank, and the kinds that the current step captures.
        self.planned: dict[str, Any] = {}
        self.kinds: frozenset[str] = frozenset()
        # The scale of this step's gradients, if the step is captured and has one.
        self.loss_scale: float | Tensor | None = None
        # Whether the shared steps and ranks, which scopes go by, take the current step.
        self.selected = False
        self._shared = settings.shared
        self._discovering = discovering
        self._given: dict[str, tuple[nn.Module, Any]] = {}
        self._names: dict[str, frozenset[str]] = {}
        self._weights: dict[str, list[Weight]] = {}
        self._keep: dict[str, tuple[str, ...]] = {}
        self._surveyed = False
        self._glanced = False
        self._n_optimized = 0
        self._by_hand = False
        self._updates: list[Update] = []
        self._captured: set[str] = set()
        self.passes = Passes(self)
        self.scopes = Scopes(self)
        self.collectors = [self.passes, self.scopes, *(collector(self) for collector in COLLECTORS)]
        self.watch = StepWatch(self, self.faults)
        self._steering = Steering(self)
        output.writer.chore = self._steering.poll

    # The models and the selection

    def add_models(self, models: dict[str, nn.Module], around: Surroundings | None = None) -> None:
        self._given.update({key: (module, None) for key, module in models.items()})
        self._surveyed = around is not None and torch.is_grad_enabled()
        self._survey(around)

    def resurvey(self) -> None:
        """Look again as training starts: jobs wrap, shard and move a model after attaching."""
        if not self._surveyed:
            self._surveyed = True
            self._survey(look_around() if self.output.launch.world_size > 1 else None)

    def glance(self) -> None:
        """Look for a value that is logged before training starts, without settling anything."""
        if not self._surveyed and not self._glanced:
            self.resurvey()
            self._surveyed, self._glanced = False, True

    def _survey(self, around: Surroundings | None) -> None:
        for key, (module, _) in self._given.items():
            if around is not None:
                self._given[key] = (around.outermost(module), around.stage_of(module))
        declared, launch = self.settings.declared, self.output.launch
        self.models = [survey(k, *given, declared, launch) for k, given in self._given.items()]
        record = self.output.record
        record.aliases = {k: v for model in self.models for k, v in model.aliases.items()}
        if any(selection.probe == "grads" for selection in self.selections):
            record.wrapped_names = {k: v for m in self.models for k, v in m.wrapped_names.items()}
        if not self._discovering and all(model.topology.whole_model for model in self.models):
            require_matches(self.selections, self.models)
        self.replan()

    def replan(self) -> None:
        """Bring the hooks in line with the models and the selection."""
        record = self.output.record
        self.planned = {s.kind: s for s in self.selections if record.rank in s.ranks}
        record.plan = {s.probe: s.as_json() for s in self.planned.values()}
        record.patterns = match_patterns(self.selections, self.models)
        self._names = {
            kind: frozenset(name for model in self.models for name in model.chosen(selection))
            for kind, selection in self.planned.items()
        }
        weights = [w for model in self.models for w in (*model.parameters, *model.buffers)]
        self._weights = {k: [w for w in weights if w.name in v] for k, v in self._names.items()}
        self._keep = {kind: selection.copies for kind, selection in self.planned.items()}
        for kind in ("input", "logged") if self.settings.flight.steps else ():
            self._keep[kind] = ("tensors",)
        self._scope = [parse_ranges(self._shared[k], k) for k in ("steps", "ranks")]
        self._find_trained()
        for collector in self.collectors:
            collector.plan()
            collector.prepare(self.kinds if self.clock.running else frozenset(self.planned))

    def _find_trained(self) -> None:
        held = {key for optimizer in self.optimizers for key in held_by(optimizer)}
        self._n_optimized = self._count_optimized()
        models = list(enumerate(self.models))
        self.trained = frozenset(
            [n for n, model in models if any(id(w.held()) in held for w in model.parameters)]
            # With master weights, the optimizer holds none of the model's own.
            or [n for n, model in models if held and any(w.trainable() for w in model.parameters)]
        )

    def _count_optimized(self) -> int:
        return sum(
            len(g["params"]) for optimizer in self.optimizers for g in optimizer.param_groups
        )

    def planned_names(self, kind: str) -> frozenset[str]:
        return self._names.get(kind, frozenset())

    def planned_weights(self, kind: str) -> list[Weight]:
        return self._weights.get(kind, [])

    def weights(self, kind: str) -> list[Weight]:
        """The parameters or buffers that get a row of this kind in this step."""
        return self._weights[kind] if kind in self.kinds else []

    # Rows

    def record(self, kind: str, items: Sequence[Item], keep: tuple[str, ...] | None = None) -> None:
        if items:
            keep = self._keep.get(kind, ()) if keep is None else keep
            self.output.recorder.record(self.current_step(), kind, items, keep)

    def hold(self, kind: str, items: Sequence[Item]) -> Held:
        return self.output.recorder.hold(kind, items, self._keep.get(kind, ()))

    def release(self, kind: str, held: Held) -> None:
        self.output.recorder.release(self.current_step(), kind, held)

    def computes_in(self, dtype: torch.dtype | None) -> None:
        step = self.current_step()
        if step.compute_dtype != dtype:
            step.compute_dtype = lowest(step.compute_dtype, dtype)

    def scaled(self, scale: Tensor) -> None:
        if self.models and self.begin() and (self.kinds or self.selected):
            self.loss_scale = float(scale) if scale.is_cpu else scale.clone()
            self.current_step().loss_scale = self.loss_scale

    # The course of a step

    def current_step(self) -> Step:
        return self.clock.step or self.clock.advance(self._first_number())

    def _first_number(self) -> int:
        known = [self.settings.start_step, self.clock.announced]
        known += map(restored_steps, self.optimizers)
        number = next((number for number in known if number is not None), None)
        if number is None and self.output.record.attempt > 0:
            self.faults.warn(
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
        self._surveyed = self._surveyed and self._n_optimized == self._count_optimized()
        self.resurvey()
        self.faults.raise_deferred()
        number = self.current_step().number
        self._take_switches(number)
        self.kinds = self._kinds_at(number)
        self.selected = (
            bool(self.models)
            and number in self._scope[0]
            and self.output.record.rank in self._scope[1]
        )
        self._captured |= self.kinds
        self.clock.running = True
        for model in self.models if self.kinds else ():
            self.computes_in(model.compute_dtype)
            if scale := zero.loss_scale(model.engine):
                self.loss_scale = self.current_step().loss_scale = scale
        for collector in self.collectors:
            collector.prepare(self.kinds)
        self._tell("begin")
        return True

    def _take_switches(self, step: int) -> None:
        switches, record = self._steering.switches, self.output.record
        while switches and switches[0].step <= step:
            switch = switches.popleft()
            if switch.step < step:
                late = f"steer was meant for step {switch.step}, and took effect here at {step}"
                self.faults.warn(f"steer {step}", late)
            record.earlier_plans.append({"until": step, "plan": record.plan})
            self.selections, self._shared = switch.selections, switch.shared
            self.replan()
            self.output.writer.flush_soon()

    def _kinds_at(self, step: int) -> frozenset[str]:
        return frozenset(
            kind for kind, selection in self.planned.items() if step in selection.steps
        )

    def _tell(self, moment: str, *args: Any) -> None:
        if not (self.kinds or self.selected):
            return
        with without_collection():
            for collector in self.collectors:
                try:
                    getattr(collector, moment)(*args)
                except Exception as error:
                    self.faults.report(f"capture {type(collector).__name__.lower()}", error)

    def counts(self, optimizer: Any) -> bool:
        """Whether this optimizer's step is one of ours."""
        if self.output.recorder.forked or not self.models:
            return False
        if not self.clock.running and torch_private.in_state_initialisation():
            return False
        if optimizer not in self.optimizers:
            held = held_by(optimizer)
            ours = any(id(w.held()) in held for model in self.models for w in model.parameters)
            if self._by_hand or not (ours or self._discovering):
                return False
            self.optimizers.add(optimizer)
            self._find_trained()
        return True

    def coming_updates(self, only: Any = None, scale: float | Tensor | None = None) -> list[Update]:
        """An update for each optimizer, or `only` one, and last for the parameters in none."""
        weights = [weight for model in self.models for weight in model.parameters]
        keys = [id(weight.held()) for weight in weights]
        updates, taken = [], set()
        for optimizer in self.optimizers:
            held = held_by(optimizer)
            taken.update(held)
            if only is None or optimizer is only:
                groups: Any = {w: held[k] for w, k in zip(weights, keys, strict=True) if k in held}
                updates.append(Update(optimizer, groups, scale))
        rest: Any = {w: None for w, key in zip(weights, keys, strict=True) if key not in taken}
        return [*updates, Update(None, rest, self.loss_scale)]

    def before_update(self, optimizer: Any, still_scaled: bool) -> None:
        if self.clock.has_stepped(optimizer):
            self.finish()
        self.begin()
        self.clock.stepping(optimizer)
        self._updates = []
        if self.kinds:
            self._updates = self.coming_updates(
                optimizer, self.loss_scale if still_scaled else None
            )
            if self.clock.awaits(self.optimizers):
                self._updates.pop()
        for update in self._updates:
            self._tell("before_update", update)

    def after_update(self, optimizer: Any) -> None:
        updates, self._updates = self._updates, []
        for update in updates:
            self._tell("after_update", update)
        if self.clock.running and not self.clock.awaits(self.optimizers):
            self.finish()

    def finish(self) -> None:
        number = self.current_step().number
        self.passes.step_finished()
        self.clock.finish()
        self.output.record.last_step = number
        self.output.writer.step_ended()
        for collector in self.collectors:
            collector.prepare(self._kinds_at(number + 1))

    def end_by_hand(self) -> None:
        """End the step, unless an optimizer just has."""
        if not self.clock.ended:
            self._by_hand = self._by_hand or not self.optimizers
            self.begin()
            for update in self.coming_updates() if self.kinds else ():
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
            if self.clock.running and not self.optimizers:
                self.faults.warn(
                    "no step", "no step ended; pass the optimizer, or call probe.step()"
                )
            return
        record = self.output.record
        for kind, selection in self.planned.items():
            if kind not in self._captured:
                self.faults.warn(
                    f"steps {selection.steps}",
                    f"steps={selection.steps} selects none of the steps that ran, "
                    f"{record.first_step}-{record.last_step}",
                )
            elif self._names[kind] and kind not in self.output.recorder.kinds:
                # Modules are warned of by name, and an optimizer may have no state.
                if kind not in ("activation", "optimizer_state"):
                    self.faults.warn(kind, f"the {selection.probe} probe never saw a tensor")
