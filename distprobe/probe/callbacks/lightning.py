"""The callback for Lightning, under either of its package names."""

import importlib
import sys
from typing import Any

from typing_extensions import Unpack

from distprobe.format.attach_config import AttachKeys
from distprobe.probe.attach import Probe, attach, check_keys


def _callback_classes() -> tuple[type, ...]:
    """Each package accepts only its own Callback, so ours derives from those in use."""
    names = ("lightning.pytorch", "pytorch_lightning")
    if loaded := [sys.modules[name].Callback for name in names if name in sys.modules]:
        return tuple(loaded)
    try:
        return (importlib.import_module(names[0]).Callback,)
    except ImportError:
        return (importlib.import_module(names[1]).Callback,)


class LightningCallback(*_callback_classes()):  # type: ignore[misc]
    """Probes a Lightning `Trainer`, under its step numbers and with its checkpoints.

    It takes `attach`'s keyword arguments. While fitting runs, `probe` is the `Probe`.
    """

    def __init__(self, probes: Any = None, **keys: Unpack[AttachKeys]) -> None:
        check_keys(probes, keys)
        self._probes, self._keys = probes, keys
        self.probe: Probe | None = None

    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.probe = attach(module, trainer.optimizers, self._probes, **self._keys)
        self.probe._link.step_comes(module, trainer.global_step)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        if self.probe is not None:
            self.probe.__exit__(type(exception), exception, None)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        # Not on_train_end: ModelCheckpoint saves once more after that.
        if self.probe is not None:
            self.probe.close()
