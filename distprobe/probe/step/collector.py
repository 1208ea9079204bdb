"""What a probe implements, and the little that it is given to work with."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distprobe.probe.errors import ErrorReporter
from distprobe.probe.hooks.modules import Call
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.weights import Weight
from distprobe.probe.settings import Settings
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock
from distprobe.probe.step.pulse import Pulse
from distprobe.probe.step.sink import RowSink
from distprobe.probe.step.update import Update


@dataclass(frozen=True)
class Context:
    settings: Settings
    # The models, and the names in them that each probe takes.
    catalog: Catalog
    # The state of the current step, to be read only.
    clock: Clock
    rows: RowSink
    pulse: Pulse
    errors: ErrorReporter
    # Makes sure that a step is running. It returns False in a forked child, which captures nothing.
    begin: Callable[[], bool]
    # Whether a module call in the model with this key is part of a step, which then begins.
    in_step: Callable[[str, Call], bool]
    # Whether a forward pass is running in a step that captures nothing.
    is_idle: Callable[[], bool]

    def weights(self, kind: str) -> list[Weight]:
        """The parameters or buffers that get a row of this kind in this step."""
        return self.catalog.weights(kind) if kind in self.clock.kinds else []


class Collector:
    """The base of the probes. Only `plan`, `prepare` and `close` are called on an idle step."""

    # If true, the other methods are called on idle steps too.
    every_step = False

    def __init__(self, context: Context) -> None:
        self.context = context

    def plan(self) -> None:
        """The models or the selection have changed: install the hooks that stay."""

    def prepare(self, kinds: frozenset[str]) -> None:
        """The coming step captures these kinds of row, which may be none."""

    def begin(self) -> None:
        """A captured step starts, before its first forward pass."""

    def join(self, model: Model) -> None:
        """A model takes part in this step, and has not run in it yet."""

    def backward(self, loss: Tensor) -> None:
        """A backward pass is about to start from `loss`, whose graph is still whole."""

    def reduced(self, optimizer: Any) -> None:
        """A trainer has reduced the gradients of this optimizer, or with None of all of them."""

    def before_replay(self, update: Update) -> None:
        """A CUDA graph is about to make this update. `before_update` comes only once it has."""

    def before_update(self, update: Update) -> None:
        """An optimizer is about to apply the gradients."""

    def applying(self, update: Update, stepping: Container[int], factor: float) -> None:
        """An update that goes in parts is about to apply one. See `TrainerEvents.applies`."""

    def after_update(self, update: Update) -> None:
        """It has applied them, or the loss scaler has skipped it."""

    def end(self) -> None:
        """A captured step is over, and whatever the job does to the weights after it is done."""

    def close(self) -> None:
        """Remove every hook, and warn of those that never fired."""
