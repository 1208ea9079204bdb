"""`log_backward`: logs the scalar that a job calls `backward` on, as its loss."""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.model.layouts import local_values
from distprobe.probe.output.rows import Item
from distprobe.probe.step.collector import Collector
from distprobe.probe.step.forwards import batch_layout

if TYPE_CHECKING:
    from distprobe.probe.session import Session


class BackwardLoss(Collector):
    """Wraps `Tensor.backward`, since no hook is given the tensor that a backward starts from."""

    def __init__(self, session: "Session") -> None:
        super().__init__(session)
        self._wrapper: Any = None
        self._original = original = Tensor.backward
        if not session.settings.keys.log_backward:
            return
        log, inside = session.errors.guarded("log the loss", self._log), False

        @functools.wraps(original)
        def backward(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            nonlocal inside
            # A tensor subclass or a torch function mode comes back here for the same call.
            if inside or torch.compiler.is_dynamo_compiling():
                return original(tensor, *args, **kwargs)
            log(tensor)
            inside = True
            try:
                return original(tensor, *args, **kwargs)
            finally:
                inside = False

        torch_private.never_compile_alone(backward)
        Tensor.backward = self._wrapper = backward  # type: ignore[method-assign,assignment]

    def _log(self, loss: Tensor) -> None:
        session = self.session
        if session.kinds and session.clock.running and loss.numel() == 1:
            layout = batch_layout(loss, session.catalog.models[0])
            session.record(
                "logged", [Item("loss", local_values(loss), layout, scale=session.loss_scale)]
            )

    def close(self) -> None:
        # If another has wrapped it since, ours stays, and logs nothing.
        if Tensor.backward is self._wrapper:
            Tensor.backward = self._original  # type: ignore[method-assign]
