"""Records the values that the job logs with `probe.log`."""

from typing import Any

import torch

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
