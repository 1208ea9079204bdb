"""The state of the current step, and the counting of steps."""

import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any

from torch import Tensor

from distprobe.probe.model.optimizers import held_by
from distprobe.probe.output.rows import Step


class Phase(Enum):
    # Nothing of the step has run yet.
    WAITING = auto()
    # Its forward and backward passes are running.
    RUNNING = auto()
    # An optimizer is applying the gradients.
    UPDATING = auto()
    # All its optimizers have stepped. It stays current until the next step begins, so that a loss
    # that is logged, or a checkpoint that is saved, after `optimizer.step()` belongs to it.
    ENDED = auto()


class Clock:
    """A step is one step of each optimizer, with all the passes that led up to it.

    Only the session changes the clock. `first_number` is given the number that a trainer has
    announced, if any, and says which number the first step has.
    """

    def __init__(self, first_number: Callable[[int | None], int]) -> None:
        self.phase = Phase.WAITING
        # None until something needs the first step's number.
        self.known_step: Step | None = None
        self.n_ended = 0
        # The kinds of row that the current step captures.
        self.kinds: frozenset[str] = frozenset()
        # Whether the shared `steps` and `ranks`, which scopes go by, take the current step.
        self.selected = False
        # The scale that this step's gradients carry, if any. An idle step does not copy a
        # GradScaler's, so there it only tells that there is one.
        self.loss_scale: float | Tensor | None = None
        self._first_number = first_number
        self._announced: int | None = None
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        # The optimizers that stepped in the step before.
        self._regular: weakref.WeakSet[Any] | None = None

    @property
    def step(self) -> Step:
        if self.known_step is None:
            self.known_step = Step(self._first_number(self._announced))
        return self.known_step

    @property
    def running(self) -> bool:
        return self.phase is Phase.RUNNING or self.phase is Phase.UPDATING

    @property
    def captured(self) -> bool:
        return bool(self.kinds) or self.selected

    @property
    def next_number(self) -> int:
        """A trainer's count can stand still or start again, and rows must stay apart."""
        return max(self.step.number + 1, self._announced or 0)

    def announce(self, number: int) -> bool:
        """Take a trainer's number for its coming step. Returns whether it is past the current."""
        self._announced = number
        return self.known_step is not None and number > self.known_step.number

    def begin(self, kinds: frozenset[str], selected: bool) -> None:
        self.phase, self.kinds, self.selected = Phase.RUNNING, kinds, selected

    def updating(self, optimizer: Any) -> None:
        self._stepped.add(optimizer)
        self.phase = Phase.UPDATING

    def updated(self) -> None:
        if self.phase is Phase.UPDATING:
            self.phase = Phase.RUNNING

    def has_stepped(self, optimizer: Any) -> bool:
        return optimizer in self._stepped

    @property
    def stepped(self) -> list[Any]:
        return list(self._stepped)

    def awaits(self, optimizers: Iterable[Any]) -> bool:
        """Whether one of `optimizers` has yet to step in this step."""
        waiting = [optimizer for optimizer in optimizers if optimizer not in self._stepped]
        if self._regular is not None:
            waiting = [optimizer for optimizer in waiting if optimizer in self._regular]
        if not waiting or (self._regular is not None and self._stepped <= self._regular):
            return bool(waiting)
        # A new optimizer has stepped. Pass over those that it replaces or wraps.
        updated = {key for optimizer in self._stepped for key in held_by(optimizer)}
        return any(not held_by(optimizer).keys() <= updated for optimizer in waiting)

    def end(self) -> None:
        self._regular, self._stepped = self._stepped, weakref.WeakSet()
        self.phase = Phase.ENDED
        self.n_ended += 1

    def advance(self) -> None:
        """Go on to the next step, which waits for its first pass."""
        self.known_step = Step(self.next_number, self.step.compute_dtype)
        self.phase, self._announced = Phase.WAITING, None
        self.kinds, self.selected, self.loss_scale = frozenset(), False, None
