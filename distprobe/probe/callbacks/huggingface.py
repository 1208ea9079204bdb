"""The callback for Hugging Face's Trainer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import transformers

from distprobe.probe.attach import Probe, attach_to_trainer
from distprobe.probe.settings import parse_settings
from distprobe.probe.trainers.link import TrainerLink


class _Follower(transformers.TrainerCallback):
    _link: TrainerLink

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._link.next_step_is(state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._link.saved(Path(args.output_dir, f"checkpoint-{state.global_step}"))


class TrainerCallback(_Follower):
    """Probes a `transformers.Trainer`, under its step numbers and with its checkpoints.

    It takes `attach`'s keyword arguments. While training runs, `probe` is the `Probe`.
    """

    def __init__(self, probes: Any = None, **keys: Any) -> None:
        self._keys = {"probes": probes, **keys}
        parse_settings(**self._keys | {"ranks": "all"})
        self.probe: Probe | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)
        self.probe, self._link = attach_to_trainer(kwargs["model"], kwargs["optimizer"], self._keys)
        self._link.next_step_is(state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.probe is not None:
            self.probe.close()


def follow(trainer: Any, link: TrainerLink) -> Callable[[], None]:
    follower = _Follower()
    follower._link = link
    link.next_step_is(trainer.state.global_step)
    trainer.add_callback(follower)
    return lambda: trainer.pop_callback(follower)
