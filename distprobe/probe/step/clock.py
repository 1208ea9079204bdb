"""Counts steps: one step of each optimizer, with all that led up to it."""

from collections.abc import Iterable
from typing import Any

from distprobe.probe.model.optimizers import held_by
from distprobe.probe.output.rows import Step


class Clock:
    """After its optimizers have stepped, a step stays current until the next one begins.

    So a loss that is logged, or a checkpoint that is saved, after `optimizer.step()` belongs to
    the step that made it.
    """

    def __init__(self) -> None:
        self.step: Step | None = None
        self.running = False
        self.ended = False
        # Whether any step has ended.
        self.has_ended = False
        # The number that a trainer has given for the next step.
        self.announced: int | None = None
        self._stepped: list[Any] = []
        self._regular: set[int] | None = None

    def advance(self, number: int) -> Step:
        self.step = Step(number, self.step.compute_dtype if self.step else None)
        self.running = self.ended = False
        return self.step

    def has_stepped(self, optimizer: Any) -> bool:
        return any(optimizer is other for other in self._stepped)

    def stepping(self, optimizer: Any) -> None:
        self._stepped.append(optimizer)

    def awaits(self, optimizers: Iterable[Any]) -> bool:
        """Whether one of `optimizers` has yet to step in this step."""
        waiting = [optimizer for optimizer in optimizers if not self.has_stepped(optimizer)]
        if self._regular is not None:
            waiting = [optimizer for optimizer in waiting if id(optimizer) in self._regular]
            if self._regular.issuperset(map(id, self._stepped)):
                return bool(waiting)
        # A newcomer has stepped. Pass over the optimizers that it replaces or wraps.
        updated = (
            {key for optimizer in self._stepped for key in held_by(optimizer)} if waiting else ()
        )
        return any(not held_by(optimizer).keys() <= set(updated) for optimizer in waiting)

    def finish(self) -> None:
        self._regular = set(map(id, self._stepped))
        self._stepped = []
        self.running, self.ended, self.has_ended = False, True, True
