"""What an adapter can tell a probe about its trainer. This is all that adapters know of a probe."""

from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn

from distprobe.probe.step.losses import Source
from distprobe.probe.step.update import Storage


class SaveEvents(Protocol):
    """What an adapter can tell of saves that no trainer reports."""

    @property
    def active(self) -> bool:
        """Whether training has begun in this process. Until then, saves are passed over."""

    def state_read(self, module: nn.Module, may_be_kept: bool) -> None:
        """The job asks for a state dict. Outside a save, it may keep a copy to save later."""

    def copied(self, module: nn.Module) -> None:
        """The job is copying or pickling `module`."""

    def look_at(self, saved: Any) -> list[Any]:
        """For `written`, the tensors in `saved`, described. Empty if none could be a weight."""

    def written(
        self,
        path: Path,
        handed: Sequence[Any],
        modules: Sequence[nn.Module] = (),
        files: list[str] | None = None,
    ) -> bool:
        """A save to `path` was given these tensors. Returns whether it holds weights.

        If they tell nothing, as on a rank that writes no file, it is a save of `modules`. `files`
        are those that this rank wrote, if `path` is a folder that may hold others.
        """

    def moved(self, source: Path, target: Path) -> None: ...

    def began(self, path: Path) -> None:
        """The files at `path` are being written in the background, until `finished` is called."""

    def finished(self, path: Path) -> None: ...


class TrainerEvents(Protocol):
    """Events about a `model` that the probe does not watch are passed over.

    An adapter that cannot tell which model an event is about gives None.
    """

    def guarded(self, doing: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with its errors reported in place of being raised into the job."""

    def warn(self, topic: str, message: str) -> None: ...

    # When a step begins, and its number

    def step_comes(self, model: nn.Module, number: int, loss_scale: float | None = None) -> None:
        """The trainer's coming step has this number. It may say so for each micro-batch."""

    def batch(self, model: nn.Module, batch: Any) -> None:
        """A training pass begins on `batch`, in a trainer that may never call `model` itself."""

    # Its loss and loss scale

    def loss(self, model: nn.Module | None, loss: Tensor, source: Source, summed: bool) -> None:
        """A micro-batch's loss. The trainer prints their sum if `summed`, and else their mean."""

    def backward(self, loss: Tensor, inputs: Sequence[Any] | None, unscaled: Tensor | None) -> None:
        """A backward pass is about to start from this scalar, which carries the loss scale.

        `unscaled` is its value without the scale, if that is known.
        """

    def backward_ended(self) -> None:
        """A backward pass has returned."""

    def backwards_are_averaged(self) -> None:
        """The trainer divides this step's gradients by the number of its backward passes."""

    def scaled(self, scale: Tensor) -> None:
        """A GradScaler is multiplying this step's losses by `scale`."""

    # Its gradients and its update

    def gradients_cleared(self, parameters: Iterable[Tensor]) -> None: ...

    def gradients_reduced(self, optimizer: Any = None) -> None:
        """The trainer has reduced the gradients after its backward pass, and not yet clipped."""

    def keeps(
        self, model: nn.Module | None, optimizer: Any, storage: Callable[[Any], Storage]
    ) -> None:
        """`optimizer` trains `model`, and `storage(optimizer)` says where its tensors lie."""

    def counts(self, optimizer: Any) -> bool:
        """Whether the step that `optimizer` is about to take is one of the probe's."""

    def before_update(self, optimizer: Any, still_scaled: bool) -> None: ...

    def after_update(self, optimizer: Any) -> None: ...

    def updating(
        self, model: nn.Module | None, optimizer: Any, still_scaled: bool
    ) -> AbstractContextManager[None]:
        """The block is one update of `model`, however often it calls a torch optimizer."""

    def applies(self, stepping: Container[int], factor: float) -> None:
        """Within `updating`, the tensors with these ids step by their gradients times `factor`."""

    # Its CUDA graphs

    def graph_captured(self, has_backward: bool, whole_step: bool) -> None:
        """The job has captured a graph, and hooks that would have run in it were passed over."""

    def graph_replays(self, optimizers: list[Any]) -> None:
        """A graph is about to run a backward pass, the steps of `optimizers`, or both."""

    def graph_updated(self, optimizer: Any, gradients: Container[int]) -> None:
        """It has stepped `optimizer`, and left the gradients at these addresses as they were."""

    # What it saved

    @property
    def saves(self) -> SaveEvents | None: ...

    def saved(self, model: nn.Module, path: Any) -> None: ...
