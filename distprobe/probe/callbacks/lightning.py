"""The callback for Lightning, under either of its package names."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

from distprobe.probe.attach import Probe, attach_to_trainer
from distprobe.probe.settings import parse_settings
from distprobe.probe.trainers.link import TrainerLink


def _callback_classes() -> tuple[type, ...]:
    """Each package accepts only its own Callback, so ours derives from those in use."""
    names = ("lightning.pytorch", "pytorch_lightning")
    if loaded := [sys.modules[name].Callback for name in names if name in sys.modules]:
        return tuple(loaded)
    try:
        return (importlib.import_module(names[0]).Callback,)
    except ImportError:
        return (importlib.import_module(names[1]).Callback,)


class _Follower(*_callback_classes()):  # type: ignore[misc]
    def _follow(self, trainer: Any, link: TrainerLink) -> None:
        self._link = link
        link.gives_batches_and_losses()
        link.next_step_is(trainer.global_step)
        save = trainer.save_checkpoint

        # No callback is told where a checkpoint goes.
        def save_and_report(filepath: Any, *args: Any, **kwargs: Any) -> None:
            save(filepath, *args, **kwargs)
            link.saved(filepath)

        trainer.save_checkpoint = save_and_report

    def _leave(self, trainer: Any) -> None:
        vars(trainer).pop("save_checkpoint", None)

    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, index: int) -> None:
        self._link.next_step_is(trainer.global_step)
        self._link.batch(batch)

    def on_before_backward(self, trainer: Any, module: Any, loss: Any) -> None:
        self._link.loss(loss)


class LightningCallback(_Follower):
    """Probes a Lightning `Trainer`, under its step numbers and with its checkpoints.

    It takes `attach`'s keyword arguments. While fitting runs, `probe` is the `Probe`.
    """

    def __init__(self, probes: Any = None, **keys: Any) -> None:
        self._keys = {"probes": probes, **keys}
        parse_settings(**self._keys | {"ranks": "all"})
        self.probe: Probe | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.probe, link = attach_to_trainer(module, trainer.optimizers, self._keys)
        self._follow(trainer, link)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._leave(trainer)
        if self.probe is not None:
            self.probe.__exit__(type(exception), exception, None)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        # Not on_train_end: ModelCheckpoint saves once more after that.
        self._leave(trainer)
        if self.probe is not None:
            self.probe.close()


def follow(trainer: Any, link: TrainerLink) -> Callable[[], None]:
    follower = _Follower()
    follower._follow(trainer, link)
    trainer.callbacks.append(follower)

    def undo() -> None:
        follower._leave(trainer)
        trainer.callbacks = [other for other in trainer.callbacks if other is not follower]

    return undo
