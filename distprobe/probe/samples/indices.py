"""Learns which samples of its data set each batch of a DataLoader holds.

Trainers fetch batches ahead and move them to the device, so neither their order nor their identity
says which batch a loss is of. The sums of each sample's labels do.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.patching import patch

# How many batches are remembered, and the most elements of a tensor that may be the labels.
_MAX_BATCHES, _MAX_ELEMENTS = 130, 2**18


class Fetched(NamedTuple):
    number: int
    indices: list[int]
    # By sample: for each tensor of the batch its sum, and its sum without the first element.
    sums: np.ndarray


def _sums(batch: Any, n_samples: int) -> list[np.ndarray]:
    sums = []
    for _, tensor in tensors_in(batch):
        if type(tensor) is not Tensor or not tensor.is_cpu or tensor.layout != torch.strided:
            continue
        if tensor.is_nested or tensor.dtype not in (torch.int64, torch.int32, torch.float32):
            continue
        if tensor.shape[:1] == (n_samples,) and 0 < tensor.numel() <= _MAX_ELEMENTS:
            values = tensor.detach().numpy().reshape(n_samples, -1)
            # A negative id is an ignored label.
            values = values if tensor.is_floating_point() else values.clip(min=0)
            total = values.sum(1, dtype=np.float64)
            sums += [total, total - values[:, 0]] if values.shape[1] > 1 else [total]
    return sums


class Indices:
    """Batches are read only while `wanted()` is true."""

    def __init__(self, errors: ErrorReporter, wanted: Callable[[], bool]) -> None:
        self._wanted = wanted
        # For each iterator, the indices of the batches that it has asked for, by their turn.
        self._asked: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self._numbers, self._last_matched = itertools.count(), -1
        self.recent: deque[Fetched] = deque(maxlen=_MAX_BATCHES)
        self._guarded_note = errors.guarded("read a batch's indices", self._note)
        iterator, asks = torch_private.loader_index_method()
        self._undo = [patch(iterator, asks, self._ask), patch(iterator, "__next__", self._give)]

    def _ask(self, original: Callable[..., Any], iterator: Any) -> Any:
        indices = original(iterator)
        self._asked.setdefault(iterator, {})[torch_private.loader_turns(iterator)[0]] = indices
        return indices

    def _give(self, original: Callable[..., Any], iterator: Any) -> Any:
        batch = original(iterator)
        indices = self._asked.get(iterator, {}).pop(torch_private.loader_turns(iterator)[1], None)
        if isinstance(indices, list) and indices and self._wanted():
            self._guarded_note(indices, batch)
        return batch

    def _note(self, indices: list[Any], batch: Any) -> None:
        if isinstance(indices[0], int | np.integer) and (sums := _sums(batch, len(indices))):
            self.recent.append(Fetched(next(self._numbers), list(indices), np.array(sums)))

    def of(self, label_sums: np.ndarray, among: Sequence[Fetched]) -> list[int] | None:
        """The indices of the one batch that has these labels, and is not older than the last."""

        def matching(batches: Sequence[Fetched]) -> list[Fetched]:
            alike = (batch for batch in batches if len(batch.indices) == len(label_sums))
            close = ((b, np.isclose(b.sums, label_sums, 1e-9, 1e-9, True)) for b in alike)
            return [batch for batch, equal in close if equal.all(1).any()]

        found = matching([batch for batch in among if batch.number > self._last_matched])
        # A step may compute several losses from one batch.
        found = found or matching([batch for batch in among if batch.number == self._last_matched])
        if found:
            self._last_matched = found[0].number
        return found[0].indices if len(found) == 1 else None

    def close(self) -> None:
        while self._undo:
            self._undo.pop()()
