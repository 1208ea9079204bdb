"""Hugging Face's Trainer, and its subclasses such as TRL's."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching


class HuggingFace(Adapter):
    name = "transformers"

    def watchers(self) -> Mapping[Target, Watcher]:
        return {
            "transformers.trainer_callback:CallbackHandler.call_event": self._event,
            "transformers.trainer:Trainer.training_step": self._training_step,
        }

    def _event(
        self, handler: Any, event: str, args: Any, state: Any, *_: Any, **__: Any
    ) -> Watching:
        if event in ("on_train_begin", "on_step_begin"):
            self.events.step_comes(handler.model, state.global_step)
        elif event == "on_save":
            self.events.saved(
                handler.model, Path(args.output_dir, f"checkpoint-{state.global_step}")
            )
        yield

    def _training_step(self, trainer: Any, *_: Any, **__: Any) -> Watching:
        # The Trainer prints the sum of these over a step, averaged over the ranks.
        loss = yield
        self.events.loss(trainer.model, loss, self.source, summed=True)
