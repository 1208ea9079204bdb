"""Writes a save's `saved_param` rows: the weights that the rank held, and where they came from."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from distprobe.probe.collectors.state import saved_items
from distprobe.probe.model.inspection import Model, inspect_model
from distprobe.probe.model.wrappers import module_type
from distprobe.probe.output.rows import Item
from distprobe.probe.saves import contents
from distprobe.probe.saves.contents import Handed
from distprobe.probe.saves.history import History
from distprobe.probe.saves.places import Places
from distprobe.probe.session import Session
from distprobe.probe.step.clock import Phase


@dataclass(frozen=True)
class _Noticed:
    """What is known of a save that the job did not report itself."""

    handed: Sequence[Handed]
    # For a folder that may hold other things too, the paths in it that this rank wrote.
    files: list[str] | None


class Saves:
    """The `SaveEvents` of one session. See that protocol for what its methods mean."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._places = Places(session.output)
        self._histories: dict[str, History] = defaultdict(History)
        # The models, by key, whose weights were read before their first update.
        self._started: weakref.WeakValueDictionary[str, nn.Module] = weakref.WeakValueDictionary()
        # Modules that we do not watch and whose state dict was asked for, such as an average.
        self._others: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._training_thread: int | None = None

    @property
    def active(self) -> bool:
        session = self._session
        # Before training, a row would fix the step's number ahead of a resume.
        began = session.clock.known_step is not None
        return began and bool(session.catalog.models) and not session.output.recorder.forked

    @property
    def _may_read(self) -> bool:
        """On another thread, an update may change the weights while they are being read."""
        return self._training_thread in (None, threading.get_ident())

    @property
    def _weights_step(self) -> int:
        """The last step whose update the weights have had."""
        clock = self._session.clock
        return clock.step.number - (clock.phase is not Phase.ENDED and not clock.stepped)

    def before_update(self, optimizer: Any) -> None:
        """Take the fingerprints of the models that are about to have their first update."""
        catalog = self._session.catalog
        self._training_thread = threading.get_ident()
        for key in catalog.models_of(optimizer):
            model = catalog.models.get(key)
            if model and (inner := model.inner) is not None and self._started.get(key) is not inner:
                self._started[key] = inner
                self._histories[key] = History()
                # A forward pass has changed the buffers already.
                items = saved_items(model, "", buffers=False)
                self._histories[key].take(self._session.clock.step.number - 1, items)

    def _snapshot(self, models: Iterable[Model]) -> None:
        for model in models:
            if model.key in self._started and self._may_read:
                history = self._histories[model.key]
                if history.has_room(self._session.clock.n_ended):
                    history.take(self._weights_step, saved_items(model, ""))

    def state_read(self, module: nn.Module, may_be_kept: bool) -> None:
        if not (models := self._session.catalog.related(module)):
            self._others[id(module)] = module
        elif may_be_kept:
            self._snapshot(models)

    def copied(self, module: nn.Module) -> None:
        self._snapshot(m for m in self._session.catalog.models.values() if m.inner is module)

    def look_at(self, saved: Any) -> list[Handed]:
        if isinstance(saved, nn.Module) and not self._session.catalog.related(saved):
            self._others[id(saved)] = saved
        sizes = [contents.parameter_sizes(m) for m in self._session.catalog.models.values()]
        handed = contents.handed_tensors(saved)
        return handed if any(tensor.numel in own for tensor in handed for own in sizes) else []

    def _inspect_other(self, module: nn.Module, taken: Iterable[str]) -> Model:
        key = name = module_type(module)
        keys, copy = {*taken, *self._session.catalog.models}, 1
        while key in keys:
            copy += 1
            key = f"{name}_{copy}"
        session = self._session
        return inspect_model(key, module, None, session.settings.declared, session.output.launch)

    def _owners(self, handed: Sequence[Handed]) -> list[Model]:
        """The models whose own tensors were handed over, and those that the rest may be from."""
        catalog, owners = self._session.catalog, []
        for model in catalog.models.values():
            own = contents.addresses(model)
            if any(tensor.address in own for tensor in handed):
                owners.append(model)
                handed = [tensor for tensor in handed if tensor.address not in own]
        for module in list(self._others.values()):
            own = {found for p in module.parameters() if (found := contents.address(p))}
            if any(
                tensor.address in own for tensor in handed
            ) and not self._session.catalog.related(module):
                owners.append(self._inspect_other(module, (owner.key for owner in owners)))
                handed = [tensor for tensor in handed if tensor.address not in own]
        unclaimed = (m for k, m in catalog.models.items() if k not in catalog.resting)
        return owners + [m for m in unclaimed if m not in owners and contents.named_like(m, handed)]

    def written(
        self,
        path: Path,
        handed: Sequence[Handed],
        modules: Sequence[nn.Module] = (),
        files: list[str] | None = None,
    ) -> bool:
        def find() -> list[Model]:
            related = (
                model for module in modules for model in self._session.catalog.related(module)
            )
            return (self._owners(handed) if handed else []) or list(dict.fromkeys(related))

        if not (models := find()):
            return False
        if self._may_read and self._refresh():
            models = find()
        self._record(path, models, _Noticed(handed, files))
        return True

    def checkpoint(self, path: str | os.PathLike[str], trainers: Model | None = None) -> None:
        """Record the weights of the model that a trainer saved, or else of all that are in use."""
        catalog = self._session.catalog
        self._refresh()
        keys = (
            [trainers.key] if trainers else [k for k in catalog.models if k not in catalog.resting]
        )
        self._record(Path(path).expanduser(), [catalog.models[key] for key in keys], None)

    def _refresh(self) -> bool:
        session = self._session
        session.catalog.preview()
        return bool(session.clock.n_ended) and session.catalog.refresh(thorough=True)

    def _record(self, path: Path, models: Sequence[Model], noticed: _Noticed | None) -> None:
        session = self._session
        label = self._places.label(path, session.clock.step.number)
        handed = noticed.handed if noticed else ()
        addresses = {tensor.address for tensor in handed if tensor.address}
        for model in models:
            earlier = self._histories[model.key].by_name() if model.key in self._started else {}
            shared = {
                "saved_from": model.key or model.type_name,
                "weights_step": self._weights_step,
            }
            items: list[Item] = []
            for item in saved_items(model, label):
                extra: dict[str, Any] = {**shared, **earlier.get(item.name, {})}
                if noticed is not None and item.tensor is not None:
                    extra["saved_copy"] = contents.address(item.tensor) not in addresses
                    extra["saved_files"] = None if items else noticed.files
                    if not self._may_read:
                        item = item._replace(tensor=None, like=item.tensor)
                items.append(item._replace(extra=extra))
            session.rows.record("saved_param", items)
            # The fingerprint of a rounded copy cannot be worked out from the weight's.
            for item in contents.narrowed(items, handed):
                extra = {**shared, "saved_copy": True}
                session.rows.record("saved_param", [item._replace(extra=extra)])
        self._places.recorded(label, path)
        session.rows.flush()

    def moved(self, source: Path, target: Path) -> None:
        self._places.moved(source, target)

    def began(self, path: Path) -> None:
        self._places.began(path)

    def finished(self, path: Path) -> None:
        self._places.finished(path)
