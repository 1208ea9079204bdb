"""What the job itself tells a probe: values to log, and checkpoints that it has saved."""

import os
from pathlib import Path
from typing import Any

import torch

from distprobe.probe.collectors.state import saved_items
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import Layout, is_dtensor, local_values
from distprobe.probe.output.rows import Item, Step
from distprobe.probe.session import Session
from distprobe.probe.step.clock import Phase


class Journal:
    def __init__(self, session: Session) -> None:
        self._session = session
        # The latest step in which something was logged before the update, and those names.
        self._early_step: Step | None = None
        self._early_names: set[str] = set()

    def log(self, name: str, value: Any) -> None:
        session, clock = self._session, self._session.clock
        if not isinstance(value, torch.Tensor):
            exact = torch.float64 if isinstance(value, float) else None
            value = torch.as_tensor(value, dtype=exact, device="cpu")
        if name == "loss":
            session.losses.logged_by_user()
        if clock.phase is Phase.ENDED and clock.step is self._early_step:
            if name in self._early_names:
                session.advance()
        if clock.phase is not Phase.ENDED:
            if clock.step is not self._early_step:
                self._early_step, self._early_names = clock.step, set()
            self._early_names.add(name)
        session.catalog.preview()
        model = session.catalog.first
        layout = Layout() if model is None else model.batch_layout(value)
        if is_dtensor(value) and layout.layout == "partial" and value.dim() == 0:
            session.errors.warn(
                f"partial {name}",
                f"{name!r} is one term of a sum over ranks, so only its sketch can be merged; "
                "log its full_tensor() instead",
            )
        session.rows.record("logged", [Item(name, local_values(value), layout)])

    def checkpoint(self, path: str | os.PathLike[str], trainers: Model | None = None) -> None:
        """Record the weights of the model that a trainer saved, or else of all that are in use."""
        session, catalog = self._session, self._session.catalog
        catalog.preview()
        if session.clock.n_ended:
            catalog.refresh(thorough=True)
        label = session.output.folder.label(Path(path).expanduser())
        keys = (
            [trainers.key] if trainers else [k for k in catalog.models if k not in catalog.resting]
        )
        for key in keys:
            session.rows.record("saved_param", saved_items(catalog.models[key], label))
        session.rows.flush()
