"""Follows a model that was given to `attach` when the job drops it and trains a copy instead."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from distprobe.probe.model.optimizers import held_by
from distprobe.probe.model.surroundings import ModuleRegistry
from distprobe.probe.session import Session


class Successors:
    """A successor is a model of a dropped one's class that an optimizer steps. It takes its names.

    `is_newest` says whether no later probe is open, whose model that would more likely be.
    """

    def __init__(
        self, start: Callable[[], Session], registry: ModuleRegistry, is_newest: Callable[[], bool]
    ) -> None:
        self._start, self._registry, self._is_newest = start, registry, is_newest
        self._examined: weakref.WeakSet[Any] = weakref.WeakSet()

    def trainer_trains(self, model: nn.Module) -> None:
        """The model's first optimizer step will show whether it is a successor."""

    def optimizer_steps(self, optimizer: Any) -> None:
        session = self._start()
        catalog = session.catalog
        if optimizer in catalog.optimizers or optimizer in self._examined:
            return
        catalog.forget_dropped()
        if not catalog.dropped or not self._is_newest():
            return
        self._examined.add(optimizer)
        around, held = self._registry.look(), held_by(optimizer)
        watched = {id(model.inner) for model in catalog.models.values()}
        for root in around.roots():
            key = next((k for k, kind in catalog.dropped.items() if type(root) is kind), None)
            if key is None or id(root) in watched:
                continue
            if any(id(parameter) in held for parameter in root.parameters()):
                catalog.add_models({key: root}, around)
                session.errors.warn(
                    f"successor {key}",
                    f"the job dropped the {type(root).__name__} that was given to attach, and "
                    "trains another; its rows take the same names, and its first step has no "
                    "rows from the forward and backward passes",
                )
