"""Leads the setup probe through an attempt's first steps, and keeps its few tallies after them."""

import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import Call, Found, HookSet, ModuleHook, Wanted
from distprobe.probe.model.inspection import Model
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.recorder import quietly
from distprobe.probe.setup import modes, optimizers, state
from distprobe.probe.setup.calls import Calls
from distprobe.probe.setup.facts import Fact, Facts
from distprobe.probe.setup.history import History
from distprobe.probe.setup.loaders import LoaderTally
from distprobe.probe.setup.passes import Passes
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock

KIND = "setup"
# The steps that are described, and those of them whose losses' terms are.
FIRST_STEPS, DETAILED_STEPS = 8, 2
# The steps whose module calls are watched. Not the first, which shows whether the job compiles.
_WATCHED_STEPS = (1, 2)
# After the first steps, the tallies go into the record this seldom.
_PUBLISH_EVERY = 16
_MOST_OF_A_KIND = 8


class Setup:
    """The session calls this on every step, captured or not. It makes facts, and no rows."""

    def __init__(self, output: RankOutput, catalog: Catalog, clock: Clock) -> None:
        self._recorder, self._catalog, self._clock = output.recorder, catalog, clock
        self._errors, self._record = output.errors, output.record
        self.history: History | None = None
        self._facts, self._rates = Facts(output.record), optimizers.Rates()
        self._hooks = HookSet()
        self._on = False
        # Whether an optimizer has stepped that trains none of the probed models.
        self.others_train = False
        self._inputs: Found = []
        self._passes: Passes | None = None
        self._calls: Calls | None = None
        self._loaders: list[LoaderTally] = []
        # The counts of samples and of clippings at the last update, and of clippings at its passes.
        self._rows_given = self._clips = self._clips_at_backward = 0
        self._random_state = 0
        self._rebuilds = optimizers.Rebuilds()
        self._rows_seen: float = 0
        self._described: set[str] = set()
        self._n_facts: Counter[str] = Counter()
        # For each model, the flags that it last trained with, and its passes with no gradient.
        self._flags: dict[str, dict[str, bool | None]] = {}
        self._watched: dict[str, dict[str, Any]] = {}
        self._evaluations: dict[str, Fact] = {}
        self.begin = self._guarded(self._begin)
        self.inputs = self._guarded(self._keep_inputs)
        self.backward = self._guarded(self._backward)
        self.backward_ended = self._guarded(self._backward_ended)
        self.before_update = self._guarded(self._before_update)
        self.step_ended = self._guarded(self._step_ended)

    def _guarded(self, act: Callable[..., None]) -> Callable[..., None]:
        def if_on(*args: Any) -> None:
            if self._on and not self._recorder.forked and not torch_private.is_transformed():
                act(*args)

        return self._errors.guarded("describe the job's set-up", if_on)

    @property
    def _early(self) -> bool:
        """Whether this step is described: one of the first, that the probe's `steps` selects."""
        step, selection = self._clock.known_step, self._catalog.planned.get(KIND)
        if self._clock.n_ended >= FIRST_STEPS or step is None or selection is None:
            return False
        return selection.takes_step(step.number, self._record.first_step)

    def _add(self, kind: str, fact: Fact | None) -> None:
        if fact is not None and self._n_facts[kind] < _MOST_OF_A_KIND:
            self._n_facts[kind] += 1
            self._facts.add(kind, self._clock.step.number, fact)

    def plan(self) -> None:
        self._on = KIND in self._catalog.planned
        self._watched = {}
        hooks: Wanted = {}
        for key, model in self._catalog.models.items():
            if self._on and (root := model.root) is not None:
                called = self._guarded(partial(self._called, key))
                hooks[root, key] = partial(ModuleHook, root, called, before=True, eager_only=True)
        self._hooks.renew(hooks)

    def _begin(self) -> None:
        if self.history is not None:
            self.history.training = True
        if self._early:
            self._random_state = modes.random_state()
            if self._clock.n_ended in _WATCHED_STEPS and self._calls is None:
                if not (torch_private.has_compiled() or torch_private.compiles_backward()):
                    self._calls = Calls(self._catalog.models.values(), self._guarded)
        for key, model in self._catalog.models.items() if self._early else ():
            if key not in self._described:
                self._described.add(key)
                with quietly():
                    self._describe(model)

    def _describe(self, model: Model) -> None:
        pasts = self.history.modules if self.history else {}
        for buffer in state.buffers(model, pasts):
            self._facts.add("buffer", self._clock.step.number, buffer)
        for kind, found in (
            ("load", state.loads(model, pasts)),
            ("overwritten", () if self._clock.n_ended else state.overwritten(model, pasts)),
            ("left_out", state.left_out(model, pasts)),
            ("head", state.frozen_head(model, pasts)),
            ("emptied", state.emptied(model, pasts)),
            ("tie", state.broken_ties(model, pasts)),
            ("setting", modes.extremes(model)),
        ):
            for fact in found:
                self._add(kind, fact)

    def _called(self, key: str, call: Call, found: Any) -> None:
        model = self._catalog.models.get(key)
        if model is None or call.grad_enabled or not model.training:
            return
        if torch_private.in_backward() or torch_private.in_autograd_function():
            return
        step = self._clock.n_ended
        if (tally := self._evaluations.get(key)) is None:
            tally = self._evaluations[key] = {"passes": 0, "steps": 0, "ended": None}
        if tally["ended"] != step and tally["steps"] < _MOST_OF_A_KIND and "name" not in tally:
            known = self._clock.known_step
            tally |= (modes.awake(model) or {}) | {"step": known.number if known else 0}
        tally["passes"] += 1
        tally["steps"] += tally["ended"] != step
        tally["ended"] = step

    def _keep_inputs(self, model: Model, found: Found) -> None:
        if self._early and (model.key in self._catalog.trained or not self._catalog.trained):
            self._inputs = [(k, t.detach()) for k, t in found if torch_private.is_plain(t)]
            latest = (self.history and self.history.latest) or next(iter(self._loaders), None)
            shapes = latest.shapes if latest else set()
            rows = (len(t) for _, t in self._inputs if t.ndim > 1 and t.shape[1:] in shapes)
            # A batch that was packed or cut on its way cannot be counted.
            self._rows_seen += next(rows, math.nan)

    def _backward(self, loss: Tensor) -> None:
        if self._clock.known_step is None:
            return
        catalog, step = self._catalog, self._clock.step.number
        if self.history and (loader := self.history.latest) is not None:
            self.history.latest = None
            loader.was_trained_on(step)
            if loader not in self._loaders and len(self._loaders) < _MOST_OF_A_KIND:
                self._loaders.append(loader)
        models = [catalog.models[key] for key in sorted(catalog.trained - catalog.resting)]
        for model in models:
            self._check_modes(model)
        inputs, self._inputs = self._inputs, []
        if self._early and models and self._clock.running:
            if self._passes is None:
                weights = optimizers.sampled([w for model in models for w in model.parameters])
                detailed = self._clock.n_ended < DETAILED_STEPS
                self._passes = Passes(self._facts, step, weights, detailed)
                self._clips_at_backward = self.history.clips if self.history else 0
            teachers = self._calls.teachers if self._calls else None
            with quietly():
                self._passes.starts(loss, models[0], inputs, self._clock.loss_scale, teachers)

    def _check_modes(self, model: Model) -> None:
        """Look through the model whenever one of a few of its modules has changed its mode."""
        if (watched := self._watched.get(model.key)) is None:
            watched = self._watched[model.key] = modes.watched(model)
        flags = {name: getattr(module(), "training", None) for name, module in watched.items()}
        if flags != (before := self._flags.get(model.key, {})):
            self._flags[model.key] = flags
            woken = (name for name, flag in flags.items() if flag and before.get(name) is False)
            if thawed := next((n for n in woken if modes.is_frozen_norm(watched[n]())), None):
                self._add("thawed", {"name": thawed})
            found = modes.asleep(model)
            if found or self._n_facts["mode"]:
                self._add("mode", {"model": model.name, "changed": bool(before)} | (found or {}))

    def _backward_ended(self) -> None:
        if self._calls is not None and not torch_private.in_backward():
            self._calls.backward_ended()
        if self._passes is not None:
            with quietly():
                self._passes.ends()

    def _before_update(self, optimizer: Any, still_scaled: bool) -> None:
        catalog, clock = self._catalog, self._clock
        is_new = self._rebuilds.is_new(optimizer)
        held = catalog.held(optimizer) if self._early or is_new else []
        if is_new:
            self._add("rebuilt", self._rebuilds.replaces(optimizer, held))
        self._rates.stepped(optimizer, clock.step.number, held[-1].name if held else None)
        if not self._early:
            self._rows_given = sum(loader.rows for loader in self._loaders)
            self._clips = self.history.clips if self.history else 0
            return
        passes, self._passes = self._passes, None
        if clock.n_ended < DETAILED_STEPS:
            others = [] if passes else [o for o in clock.stepped if o is not optimizer]
            self._add(
                "optimizer", optimizers.described(optimizer, held, others, catalog.models.values())
            )
        if not clock.n_ended and isinstance(optimizer, torch.optim.Optimizer):
            with quietly():
                self._add("moments", optimizers.first_state(optimizer, held))
        if passes is None:
            return
        storage = catalog.storage(optimizer)
        plain = isinstance(optimizer, torch.optim.Optimizer) and not storage.trainer_reduces
        # Master weights and FSDP1 take the gradients away from the parameters as they please.
        flattened = any(isinstance(weight.fsdp, torch_private.Fsdp1Parameter) for weight in held)
        plain = plain and bool(held) and not flattened
        about: Fact = {
            "optimizers": len(catalog.active_optimizers()) + self.others_train,
            "plain": plain and not any(model.stage for model in catalog.models.values()),
            # A fused optimizer is handed the scale, and divides by it itself.
            "still_scaled": still_scaled and getattr(optimizer, "grad_scale", None) is None,
        }
        if (history := self.history) is not None:
            about["clipped"] = history.clips - self._clips_at_backward
            about["clipped_early"], self._clips = (
                self._clips_at_backward - self._clips,
                history.clips,
            )
        trained = [catalog.models[key] for key in catalog.models_of(optimizer)]
        if len(trained) == 1 and (ddp := trained[0].ddp) is not None:
            about["averaged_over"] = ddp.process_group.size()
        if dropping := next((f for m in trained if (f := modes.awake(m)) and f["rate"]), None):
            about |= {"dropout": dropping["name"], "random_state": modes.random_state()}
            about["drew"] = about["random_state"] != self._random_state
        if len(self._loaders) == 1:
            given, self._rows_given = (
                self._loaders[0].rows - self._rows_given,
                self._loaders[0].rows,
            )
            about |= {
                "rows_given": given,
                "rows_seen": self._rows_seen if self._rows_seen > 0 else 0,
            }
        self._rows_seen = 0
        with quietly():
            passes.applied(about)

    def step_is_over(self) -> None:
        # Compiled code guards on the functions that it calls, and would be compiled again.
        if not self._on and self.history is not None and not torch_private.has_compiled():
            self.history.close()
            self.history = None
        if self._calls is not None:
            self._calls.close()
        self.step_ended()
        self._calls = None

    def _step_ended(self) -> None:
        if self._passes is not None:
            with quietly():
                self._passes.ends()
        self._passes, self._inputs = None, []
        for kind, fact in self._calls.facts() if self._calls else ():
            self._add(kind, fact)
        if self.history is not None:
            self._rates.step_ended(self.history.schedulers, self._clock.step.number)
        n_ended = self._clock.n_ended
        if n_ended < FIRST_STEPS or self._facts.waiting or n_ended % _PUBLISH_EVERY == 0:
            self._publish()

    def _publish(self) -> None:
        evaluations = [
            {"fact": "evaluation", "trained": key in self._catalog.trained}
            | {"all_steps": self._clock.n_ended}
            | tally
            for key, tally in self._evaluations.items()
            if "name" in tally
        ]
        loaders = (loader.fact() for loader in self._loaders)
        self._facts.publish([*self._rates.facts(), *loaders, *evaluations])

    def close(self) -> None:
        self._hooks.renew({})
        if self._calls is not None:
            self._calls.close()
        self._guarded(self._publish)()
        self._on, self._passes, self._inputs = False, None, []
