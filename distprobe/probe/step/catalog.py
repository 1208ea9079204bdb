"""What a rank watches: its models and optimizers, and the names that the selection takes.

It holds them weakly. A model that the job drops leaves the catalog, and has no more rows.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.format.attempts import RankRecord
from distprobe.format.ranges import parse_ranges
from distprobe.format.selection import Selection
from distprobe.probe.launch import Launch
from distprobe.probe.model.inspection import Model, inspect_model
from distprobe.probe.model.matching import match_patterns, require_matches
from distprobe.probe.model.optimizers import Optimizers
from distprobe.probe.model.surroundings import ModuleRegistry, Surroundings
from distprobe.probe.model.weights import Weight
from distprobe.probe.model.wrappers import unwrap
from distprobe.probe.settings import Settings
from distprobe.probe.step.update import Storage, Update


def _kinds_at(selections: Iterable[Selection], step: int, first: int | None) -> frozenset[str]:
    return frozenset(s.kind for s in selections if s.target != "step" and s.takes_step(step, first))


class Catalog:
    """Calls `changed` whenever the models or the selection have, so that hooks can follow."""

    def __init__(
        self,
        settings: Settings,
        launch: Launch,
        record: RankRecord,
        registry: ModuleRegistry,
        discovering: bool,
        changed: Callable[[], None],
    ) -> None:
        self._settings, self._launch, self._record = settings, launch, record
        self._registry = registry
        self._discovering = discovering
        self._changed = changed
        # By key, which is the prefix of their names.
        self.models: dict[str, Model] = {}
        # The class of each model that the job has dropped, by its key.
        self.dropped: dict[str, type] = {}
        self.optimizers = Optimizers()
        # The keys of the models that an optimizer trains.
        self.trained: frozenset[str] = frozenset()
        # The keys of models that a script trained and no longer uses, such as those of earlier
        # folds that the garbage collector has yet to free. They have no rows until they run again.
        self.resting: set[str] = set()
        self.selections = settings.selections
        # The selections that include this rank, by kind.
        self.planned: dict[str, Selection] = {}
        self._kinds_at: Callable[[int, int | None], frozenset[str]] = partial(_kinds_at, ())
        self._shared = settings.shared
        self._once_trained: set[str] = set()
        self._models_of: Mapping[Any, frozenset[str]] = {}
        self._storages: weakref.WeakKeyDictionary[Any, Callable[[Any], Storage]]
        self._storages = weakref.WeakKeyDictionary()
        self._names: dict[str, frozenset[str]] = {}
        self._weights: dict[str, list[Weight]] = {}
        self._copies: dict[str, tuple[str, ...]] = {}
        # Jobs wrap, shard and move a model after attaching, until they start to train it.
        self._settled = self._previewed = False
        self._patterns_are_binding = not discovering
        self._n_optimized = 0

    # Models

    @property
    def first(self) -> Model | None:
        return next((m for key, m in self.models.items() if key not in self.resting), None)

    def related(self, module: nn.Module) -> list[Model]:
        """The models that `module` is, holds or is a part of."""
        inner, parts = unwrap(module), set(map(id, module.modules()))
        return [
            model
            for model in self.models.values()
            if (root := model.inner) is not None
            and (id(root) in parts or any(part is inner for part in root.modules()))
        ]

    def add_models(self, models: dict[str, nn.Module], around: Surroundings | None = None) -> None:
        self._settled = around is not None and torch.is_grad_enabled()
        self._inspect(around, models)

    def refresh(self, thorough: bool = False) -> bool:
        """Inspect the models again if they may have changed, and return whether it did.

        That is so as training starts, and when the optimizers gain or lose parameters. `thorough`
        also compares each model's modules and tensors with those that it had.
        """
        stale = not self._settled or self._n_optimized != self._count_optimized()
        if stale or any(m.has_changed() if thorough else m.is_gone for m in self.models.values()):
            self._settled = True
            self._inspect(self._registry.look() if self._launch.world_size > 1 else None)
            self._patterns_are_binding = False
            return True
        return False

    def preview(self) -> None:
        """Inspect the models for a value that is logged before training starts."""
        if not self._settled and not self._previewed:
            self._previewed = True
            self._inspect(self._registry.look() if self._launch.world_size > 1 else None)

    def forget_dropped(self) -> None:
        if any(model.is_gone for model in self.models.values()):
            self._inspect(None)

    def _inspect(
        self, around: Surroundings | None, new: Mapping[str, nn.Module] | None = None
    ) -> None:
        found: dict[str, tuple[nn.Module, Any]] = {}
        for key, model in self.models.items():
            if (outer := model.outermost) is None:
                self.dropped[key] = model.kind
                self._patterns_are_binding = False
            else:
                found[key] = outer, model.stage
        for key, module in (new or {}).items():
            found[key] = module, None
            self.dropped.pop(key, None)
        if self._discovering and len(found) > 1:
            # A module that ran on its own may have become a part of another model since.
            inner = {key: unwrap(module) for key, (module, _) in found.items()}
            parts = {id(part) for m in inner.values() for part in m.modules() if part is not m}
            found = {k: v for k, v in found.items() if id(inner[k]) not in parts or not k}
        if around is not None:
            found = {k: (around.outermost(m), around.stage_of(m)) for k, (m, _) in found.items()}
        declared, record = self._settings.declared, self._record
        self.models = {
            key: inspect_model(key, outer, stage, declared, self._launch)
            for key, (outer, stage) in found.items()
        }
        models = list(self.models.values())
        # Rows of earlier steps still need the names of what has gone since.
        record.aliases = record.aliases | {k: v for m in models for k, v in m.aliases.items()}
        if any(selection.probe == "grads" for selection in self.selections):
            wrapped = {k: v for model in models for k, v in model.wrapped_names.items()}
            record.wrapped_names = record.wrapped_names | wrapped
        if self._patterns_are_binding and all(model.topology.whole_model for model in models):
            require_matches(self.selections, models)
        self._plan()

    def rest(self, but: Iterable[str]) -> None:
        """Let every model that a script has trained rest, but for those with these keys."""
        if self._discovering:
            self.resting = (self._once_trained & self.models.keys()).difference(but)

    # The selection

    def select(self, selections: tuple[Selection, ...], shared: Mapping[str, Any]) -> None:
        self.selections, self._shared = selections, shared
        self._plan()

    def _plan(self) -> None:
        record, models = self._record, list(self.models.values())
        self.planned = {s.kind: s for s in self.selections if record.rank in s.ranks}
        # Several parts ask about each step, and `monitor` selects many ranges of steps.
        self._kinds_at = lru_cache(maxsize=4)(partial(_kinds_at, tuple(self.planned.values())))
        record.plan = {s.probe: s.as_json() for s in self.planned.values()}
        record.patterns = {
            text: matched or record.patterns.get(text, False)
            for text, matched in match_patterns(self.selections, models).items()
        }
        self._names = {
            kind: frozenset(name for model in models for name in model.chosen(selection))
            for kind, selection in self.planned.items()
        }
        weights = [w for model in models for w in (*model.parameters, *model.buffers)]
        self._weights = {k: [w for w in weights if w.name in v] for k, v in self._names.items()}
        self._copies = {kind: selection.copies for kind, selection in self.planned.items()}
        if self._settings.flight.steps:
            self._copies |= dict.fromkeys(("input", "logged"), ("tensors",))
        self._shared = {**self._shared} | {
            key: parse_ranges(self._shared[key], key) for key in ("steps", "ranks")
        }
        self._find_trained()
        self._changed()

    def names(self, kind: str) -> frozenset[str]:
        return self._names.get(kind, frozenset())

    def pulse_modules(self) -> frozenset[str]:
        """The modules whose outputs the pulse reads: those that `activations` would."""
        if (pulse := self.planned.get("pulse")) is None:
            return frozenset()
        like = replace(pulse, probe="activations")
        return frozenset(name for model in self.models.values() for name in model.chosen(like))

    def weights(self, kind: str) -> list[Weight]:
        return self._weights.get(kind, [])

    def copies(self, kind: str) -> tuple[str, ...]:
        return self._copies.get(kind, ())

    def kinds_at(self, step: int) -> frozenset[str]:
        """The kinds of tensor that this step captures. A step that is only timed stays idle."""
        return self._kinds_at(step, self._record.first_step)

    def selects(self, step: int) -> bool:
        """Whether the shared `steps` and `ranks` take this step on this rank."""
        shared = self._shared
        return (
            bool(self.models) and step in shared["steps"] and self._record.rank in shared["ranks"]
        )

    # Optimizers

    def add_optimizer(self, optimizer: Any) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            self._find_trained()

    def storage(self, optimizer: Any) -> Storage:
        make = self._storages.get(optimizer)
        return Storage(optimizer) if make is None else make(optimizer)

    def use_storage(self, optimizer: Any, make: Callable[[Any], Storage]) -> None:
        """Take a trainer's word for where things lie. `make` must hold the job's objects weakly."""
        if optimizer not in self._storages:
            self._storages[optimizer] = make
            self.adopt(optimizer)
            self._find_trained()

    def held(self, optimizer: Any) -> list[Weight]:
        """The models' parameters that `optimizer` updates."""
        groups = self.storage(optimizer).groups()
        return [w for m in self.models.values() for w in m.parameters if id(w.held()) in groups]

    def adopt(self, optimizer: Any) -> bool:
        """Take on an optimizer that was not given, if it trains one of the models."""
        if self._discovering or self.held(optimizer):
            self.add_optimizer(optimizer)
            return True
        return False

    def models_of(self, optimizer: Any) -> frozenset[str]:
        """The keys of the models that `optimizer` trains. If that is unclear, all trained ones."""
        return self._models_of.get(optimizer) or self.trained

    def active_optimizers(self) -> list[Any]:
        """The optimizers but for those that train only resting models."""
        if not self.resting:
            return list(self.optimizers)
        return [o for o in self.optimizers if not self.models_of(o) <= self.resting]

    def _find_trained(self) -> None:
        self._n_optimized = self._count_optimized()
        owners = {id(w.held()): key for key, m in self.models.items() for w in m.parameters}
        self._models_of = weakref.WeakKeyDictionary(
            {
                o: frozenset(owners[key] for key in self.storage(o).groups() if key in owners)
                for o in self.optimizers
            }
        )
        self.trained = frozenset().union(*self._models_of.values())
        if not self.trained and self._n_optimized:
            # With master weights, the optimizer holds none of the model's own.
            self.trained = frozenset(
                key
                for key, model in self.models.items()
                if any(weight.trainable() for weight in model.parameters)
            )
        self._once_trained |= self.trained

    def _count_optimized(self) -> int:
        return sum(len(group["params"]) for o in self.optimizers for group in o.param_groups)

    def update(
        self, optimizer: Any, scale: float | Tensor | None, besides: Iterable[Update] = ()
    ) -> Update:
        """What `optimizer` updates. With None, it is about the parameters that none holds.

        The parameters of the updates in `besides` are known to be none of these.
        """
        models = (model for key, model in self.models.items() if key not in self.resting)
        others = set().union(*(update.groups for update in besides))
        weights = [(w, id(w.held())) for m in models for w in m.parameters if w not in others]
        if optimizer is None:
            optimizers = self.optimizers if weights else ()
            taken = {key for each in optimizers for key in self.storage(each).groups()}
            return Update(Storage(None), {w: None for w, k in weights if k not in taken}, scale)
        storage = self.storage(optimizer)
        held = storage.groups()
        return Update(storage, {w: held[k] for w, k in weights if k in held}, scale)

    def updates(self, scale: float | Tensor | None) -> list[Update]:
        """An update for each optimizer, and last one for the parameters in none."""
        updates = [self.update(optimizer, scale) for optimizer in self.optimizers]
        return [*updates, self.update(None, scale, besides=updates)]
