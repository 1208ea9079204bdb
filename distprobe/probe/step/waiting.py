"""Keeps tensors that hooks see one by one, so that many are read in one launch.

A launch for each would cost more than the reading itself. A tensor that waits could be changed in
place, so none does until a whole step has shown, by their values, that the job leaves them alone.
After that only their version counters are watched.
"""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.step.trial import Trial
from distprobe.stats import StatsOptions

# The most bytes that wait at once.
MAX_WAITING_BYTES = 128 * 10**6
# On the CPU, a larger tensor is best read at once, while it is in the cache.
_SMALL_ON_CPU = 2**14

_About = TypeVar("_About")


class Waiting(Generic[_About]):
    """Passes tensors on to `read`, in order. If the job changes some first, it calls `lost`."""

    def __init__(
        self,
        budget: DeviceBudget,
        options: StatsOptions,
        read: Callable[[list[_About], list[Tensor]], None],
        lost: Callable[[int], None],
    ) -> None:
        self._budget, self._read, self._lost = budget, read, lost
        self._abouts: list[_About] = []
        self._tensors: list[Tensor] = []
        self._marks: list[object] = []
        self._size = 0
        self._trial = Trial(options)
        # In the first step that has tensors, they are read at once and watched as well.
        self._on_trial, self._watched = True, False
        # Whether tensors may wait, or None until the trial has told.
        self._trusted: bool | None = None
        # Each device has a backward thread of its own.
        self._lock = threading.RLock()

    def add(self, about: _About, tensor: Tensor, may_wait: bool) -> bool:
        """Returns whether the tensor is the first to wait, so that a `flush` must follow."""
        with self._lock:
            mark = None
            if may_wait and (self._trusted or self._on_trial):
                mark = torch_private.write_mark(tensor)
            if mark is None or ((size := tensor.nbytes) > _SMALL_ON_CPU and tensor.is_cpu):
                self.flush()
                self._read([about], [tensor])
                return False
            if self._on_trial:
                self._read([about], [tensor])
                self._trial.read(tensor)
            self._abouts.append(about)
            self._tensors.append(tensor)
            self._marks.append(mark)
            self._size += size
            # The tensor that is one too many is read with the others, and so is never kept.
            if self._size > MAX_WAITING_BYTES or not self._budget.fits(tensor, self._size):
                self.flush()
            return len(self._tensors) == 1

    def flush(self) -> None:
        if not self._tensors:
            return
        with self._lock:
            abouts, tensors, marks = self._abouts, self._tensors, self._marks
            self._abouts, self._tensors, self._marks, self._size = [], [], [], 0
            unread, self._watched = not self._on_trial, True
            if list(map(torch_private.write_mark, tensors)) != marks:
                self._trusted = self._on_trial = False
                if unread:
                    self._lost(len(tensors))
            elif unread:
                self._read(abouts, tensors)
            else:
                self._trial.read_again(tensors)

    def step_ended(self) -> None:
        self.flush()
        if self._watched and self._trusted is None:
            self._on_trial, self._trusted = False, self._trial.unchanged()
