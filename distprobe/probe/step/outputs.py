"""Measures the blocks' outputs for the pulse, small ones together at the end of the forward pass.

A launch for each would cost more than the reading itself. An output that waits could be changed in
place, so none does until a whole step has shown that the job leaves them alone.
"""

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.samples import OPTIONS, Described
from distprobe.stats import Meter, Piece, Readings

# The most bytes of outputs that wait at once. Backward needs most of them kept anyway.
MAX_WAITING_BYTES = 64 * 10**6


class _Waiting:
    """Outputs that are kept alive, each with its `write_mark` of when it was made."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.marks: list[tuple[int, ...] | None] = []
        self.size = 0


class Outputs:
    def __init__(self, budget: DeviceBudget, errors: ErrorReporter) -> None:
        self._budget, self._errors = budget, errors
        self._meter = Meter(OPTIONS)
        self._described: list[Described] = []
        self._waiting = _Waiting()
        # Whether outputs may wait. While it is None, they are read at once and watched as well.
        self._may_wait: bool | None = None

    def __len__(self) -> int:
        return len(self._described)

    def add(self, described: Described, tensor: Tensor, compiled: bool) -> None:
        """Compiled code reuses the memory of its results, so those never wait."""
        mark = None
        if self._may_wait is not False and not compiled and tensor.layout is torch.strided:
            size = self._waiting.size + tensor.nbytes
            if size <= MAX_WAITING_BYTES and self._budget.fits(tensor, size):
                mark = torch_private.write_mark(tensor)
        if mark is None:
            self.read_waiting()
        else:
            with torch_private.unobserved():
                self._waiting.tensors.append(tensor.detach())
            self._waiting.marks.append(mark)
            self._waiting.size = size
        if mark is None or not self._may_wait:
            with quietly():
                self._meter.add([Piece(tensor)])
        self._described.append(described)

    def read_waiting(self) -> None:
        if not self._waiting.tensors:
            return
        waiting, self._waiting = self._waiting, _Waiting()
        if list(map(torch_private.write_mark, waiting.tensors)) != waiting.marks:
            self._may_wait = False
        elif self._may_wait:
            with quietly():
                self._meter.add([Piece(tensor) for tensor in waiting.tensors])

    def take(self) -> tuple[list[Described], Readings] | None:
        """The outputs since the last call, or None if there are none or some could not be read."""
        self.read_waiting()
        described, self._described, readings = self._described, [], self._meter.take()
        if len(readings) != len(described):
            self._errors.warn(
                "pulse outputs",
                "one step's pulse has no row of the blocks' outputs, since the job changed or "
                "freed one before it was read; from now on each is read at once",
            )
            self._may_wait = False
            return None
        if described and self._may_wait is None:
            self._may_wait = True
        return (described, readings) if described else None
