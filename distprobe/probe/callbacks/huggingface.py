"""The callback for Hugging Face's Trainer."""

from typing import Any

import transformers
from typing_extensions import Unpack

from distprobe.format.attach_config import AttachKeys
from distprobe.probe.attach import Probe, attach, check_keys


class TrainerCallback(transformers.TrainerCallback):
    """Probes a `transformers.Trainer`, under its step numbers and with its checkpoints.

    It takes `attach`'s keyword arguments. While training runs, `probe` is the `Probe`.
    """

    def __init__(self, probes: Any = None, **keys: Unpack[AttachKeys]) -> None:
        check_keys(probes, keys)
        self._probes, self._keys = probes, keys
        self.probe: Probe | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.on_train_end(args, state, control)
        self.probe = attach(kwargs["model"], kwargs["optimizer"], self._probes, **self._keys)
        self.probe._link.step_comes(kwargs["model"], state.global_step)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.probe is not None:
            self.probe.close()
