"""Lightning's Trainer, under either of its package names."""

from collections.abc import Mapping
from typing import Any

from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching


class Lightning(Adapter):
    name = "lightning"

    def watchers(self) -> Mapping[Target, Watcher]:
        watchers: dict[str, Watcher] = {
            "trainer.call:_call_callback_hooks": self._callback_hook,
            "trainer.call:_call_strategy_hook": self._strategy_hook,
            # No callback is told where a checkpoint goes.
            "trainer.trainer:Trainer.save_checkpoint": self._save,
        }
        return {
            f"{package}.{target}": watcher
            for package in ("lightning.pytorch", "pytorch_lightning")
            for target, watcher in watchers.items()
        }

    def _callback_hook(self, trainer: Any, hook_name: str, *args: Any, **_: Any) -> Watching:
        if hook_name in ("on_train_start", "on_train_batch_start"):
            self.events.step_comes(trainer.lightning_module, trainer.global_step)
        if hook_name == "on_train_batch_start":
            self.events.batch(trainer.lightning_module, args[0])
        yield

    def _strategy_hook(self, trainer: Any, hook_name: str, *_: Any, **__: Any) -> Watching:
        result = yield
        # Under manual optimization, what `training_step` returns is not what it trains on.
        if hook_name == "training_step" and trainer.lightning_module.automatic_optimization:
            loss: Any = result.get("loss") if isinstance(result, Mapping) else result
            self.events.loss(trainer.lightning_module, loss, self.source, summed=False)

    def _save(self, trainer: Any, filepath: Any, *_: Any, **__: Any) -> Watching:
        yield
        self.events.saved(trainer.lightning_module, filepath)
