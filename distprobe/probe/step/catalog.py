"""What a rank watches: its models and optimizers, and the names that the selection takes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.format.ranges import parse_ranges
from distprobe.format.selection import Selection
from distprobe.probe.model.inspection import Model, inspect_model
from distprobe.probe.model.matching import match_patterns, require_matches
from distprobe.probe.model.optimizers import Optimizers, held_by
from distprobe.probe.model.surroundings import Surroundings, scan_heap
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.settings import Settings
from distprobe.probe.step.collector import Update


class Catalog:
    """Calls `changed` whenever the models or the selection have, so that hooks can follow."""

    def __init__(
        self, settings: Settings, output: RankOutput, discovering: bool, changed: Callable[[], None]
    ) -> None:
        self._settings = settings
        self._launch, self._record = output.launch, output.record
        self._discovering = discovering
        self._changed = changed
        self.models: list[Model] = []
        self.optimizers = Optimizers()
        # The indices of the models that an optimizer trains.
        self.trained: frozenset[int] = frozenset()
        self.selections = settings.selections
        # The selections that include this rank, by kind.
        self.planned: dict[str, Selection] = {}
        self._shared = settings.shared
        self._given: dict[str, tuple[nn.Module, Any]] = {}
        self._names: dict[str, frozenset[str]] = {}
        self._weights: dict[str, list[Weight]] = {}
        self._copies: dict[str, tuple[str, ...]] = {}
        self._surveyed = self._glanced = False
        self._n_optimized = 0

    def add_models(self, models: dict[str, nn.Module], around: Surroundings | None = None) -> None:
        self._given.update({key: (module, None) for key, module in models.items()})
        self._surveyed = around is not None and torch.is_grad_enabled()
        self._survey(around)

    def resurvey(self) -> None:
        """Look again as training starts, since jobs wrap, shard and move a model after attaching,
        and whenever the optimizers gain parameters."""
        if not self._surveyed or self._n_optimized != self._count_optimized():
            self._surveyed = True
            self._survey(scan_heap() if self._launch.world_size > 1 else None)

    def glance(self) -> None:
        """Look for a value that is logged before training starts, without settling anything."""
        if not self._surveyed and not self._glanced:
            self.resurvey()
            self._surveyed, self._glanced = False, True

    def _survey(self, around: Surroundings | None) -> None:
        for key, (module, _) in self._given.items():
            if around is not None:
                self._given[key] = (around.outermost(module), around.stage_of(module))
        declared, record = self._settings.declared, self._record
        self.models = [
            inspect_model(k, *given, declared, self._launch) for k, given in self._given.items()
        ]
        record.aliases = {k: v for model in self.models for k, v in model.aliases.items()}
        if any(selection.probe == "grads" for selection in self.selections):
            record.wrapped_names = {k: v for m in self.models for k, v in m.wrapped_names.items()}
        if not self._discovering and all(model.topology.whole_model for model in self.models):
            require_matches(self.selections, self.models)
        self.replan()

    def select(self, selections: tuple[Selection, ...], shared: Mapping[str, Any]) -> None:
        self.selections, self._shared = selections, shared
        self.replan()

    def replan(self) -> None:
        record = self._record
        self.planned = {s.kind: s for s in self.selections if record.rank in s.ranks}
        record.plan = {s.probe: s.as_json() for s in self.planned.values()}
        record.patterns = match_patterns(self.selections, self.models)
        self._names = {
            kind: frozenset(name for model in self.models for name in model.chosen(selection))
            for kind, selection in self.planned.items()
        }
        weights = [w for model in self.models for w in (*model.parameters, *model.buffers)]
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

    def weights(self, kind: str) -> list[Weight]:
        return self._weights.get(kind, [])

    def copies(self, kind: str) -> tuple[str, ...]:
        return self._copies.get(kind, ())

    def kinds_at(self, step: int) -> frozenset[str]:
        return frozenset(kind for kind, chosen in self.planned.items() if step in chosen.steps)

    def selects(self, step: int) -> bool:
        """Whether the shared `steps` and `ranks` take this step on this rank."""
        shared = self._shared
        return (
            bool(self.models) and step in shared["steps"] and self._record.rank in shared["ranks"]
        )

    def adopt(self, optimizer: Any) -> bool:
        """Take on an optimizer that was not given, if it trains one of the models."""
        held = held_by(optimizer)
        ours = any(id(w.held()) in held for model in self.models for w in model.parameters)
        if ours or self._discovering:
            self.optimizers.add(optimizer)
            self._find_trained()
        return ours or self._discovering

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
        return sum(len(group["params"]) for o in self.optimizers for group in o.param_groups)

    def updates(self, scale: float | Tensor | None) -> list[Update]:
        """An update for each optimizer, and last one for the parameters in none."""
        weights = [(w, id(w.held())) for model in self.models for w in model.parameters]
        updates, taken = [], set[int]()
        for optimizer in self.optimizers:
            held = held_by(optimizer)
            taken.update(held)
            updates.append(Update(optimizer, {w: held[k] for w, k in weights if k in held}, scale))
        return [*updates, Update(None, {w: None for w, k in weights if k not in taken}, scale)]
