"""What the callbacks for trainers share, and how a script's trainer gets one unasked."""

import importlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.session import Session

# Each trainer's module and class, and the module of ours that has its `follow(trainer, link)`.
TRAINERS = (
    ("transformers.trainer", "Trainer", "callbacks.huggingface"),
    ("lightning.pytorch.trainer.trainer", "Trainer", "callbacks.lightning"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "callbacks.lightning"),
)


class TrainerLink:
    """Passes on what a trainer knows: its step number, its loss and its checkpoints."""

    def __init__(self, session: Session, checkpoint: Callable[[Any], None]) -> None:
        self._session = session
        self.saved = checkpoint

    def next_step_is(self, number: int) -> None:
        # An explicit start_step overrides the trainer's count, and micro-batches repeat it.
        if self._session.settings.start_step is None and not self._session.clock.running:
            self._session.clock.announced = number

    def loss(self, loss: Tensor) -> None:
        self._session.errors.guarded("log the loss", self._session.passes.log_loss)(loss)

    def batch(self, batch: Any) -> None:
        self._session.errors.guarded("capture inputs", self._record_batch)(batch)

    def _record_batch(self, batch: Any) -> None:
        if self._session.begin() and "input" in self._session.kinds:
            self._session.passes.record_inputs(tensors_in(batch))

    def gives_batches_and_losses(self) -> None:
        """For a trainer that may never call the model itself."""
        self._session.logs_losses = False
        self._session.passes.trainer_gives_inputs = True


def trainer_classes() -> tuple[type, ...]:
    return tuple(filter(None, (torch_private.loaded(module, name) for module, name, _ in TRAINERS)))


def follow(trainer: Any, model: nn.Module, link: TrainerLink) -> Callable[[], None] | None:
    """Give `trainer` a callback if it trains `model`. Returns the function that undoes this."""
    trained = getattr(trainer, "model", None)
    if not (isinstance(trained, nn.Module) and any(part is model for part in trained.modules())):
        return None
    for module, name, ours in TRAINERS:
        if isinstance(trainer, torch_private.loaded(module, name)):
            return importlib.import_module(f"distprobe.probe.{ours}").follow(trainer, link)
    return None
