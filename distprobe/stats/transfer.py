"""Copies between a device and the host that make neither wait for the other.

A copy to the host is queued on the stream that computed its values, and lands in pinned memory
that was filled with a marker beforehand. It has arrived once no marker is left. Finding that out
takes no CUDA call, so any thread can do it while the job captures a graph, while a stream is stuck
in a collective, and after an error has made every CUDA call fail.
"""

import threading
import time
from collections import deque

import numpy as np
import torch
from torch import Tensor

# As a float64, this is a signalling NaN with a payload that no arithmetic or conversion produces.
_MARKER = 0x7FF4_D157_9B0B_E001
# Pinned memory is taken in slabs of this many 8-byte words, 8 MiB, and reused.
SLAB_WORDS = 2**20


class HostCopy:
    """Values on their way to the host. It holds no device memory, and any thread may read it."""

    __slots__ = ("_device", "_landing", "_words")

    def __init__(self, landing: np.ndarray, device: torch.device) -> None:
        self._landing, self._device = landing, device
        self._words: np.ndarray | None = None

    def ready(self) -> bool:
        """Whether the values have arrived. If so, they are moved out of the pinned memory."""
        if self._words is None and self._landing[-1] != _MARKER:
            words = self._landing.copy()
            # If another thread was quicker, the slab may have been reused while this one read it.
            if not (words == _MARKER).any() and self._words is None:
                self._words = words
        return self._words is not None

    def read(self) -> np.ndarray:
        """The values, flat and as float64. Unless they are `ready`, this waits for the device."""
        while not self.ready():
            # This raises if the device has failed, and then they would never arrive.
            torch.cuda.current_stream(self._device).query()
            time.sleep(1e-5)
        assert self._words is not None
        return self._words.view(np.float64)

    def number(self) -> float | None:
        """The first value, or None if it has not arrived."""
        return float(self.read()[0]) if self.ready() else None


class _BytesCopy(HostCopy):
    """Arbitrary bytes could equal the marker, so only a word that is sent after them is watched."""

    __slots__ = ("_pending",)

    def __init__(
        self, landing: np.ndarray, device: torch.device, source: np.ndarray, target: np.ndarray
    ) -> None:
        super().__init__(landing, device)
        self._pending: tuple[np.ndarray, np.ndarray] | None = source, target

    def ready(self) -> bool:
        with _moving:
            if self._pending is not None and super().ready():
                source, target = self._pending
                target[:] = source
                self._pending = None
            return self._pending is None


class _Slab:
    """Pinned memory, and the copies that have been given a part of it."""

    def __init__(self, size: int) -> None:
        # When torch frees pinned memory that it has seen in a copy, it records an event on that
        # stream, which aborts the process after a CUDA error. It knows a block by its tensor and
        # by its first address, so copies go through NumPy's view and leave out the first words.
        pinned = torch.empty(size + 8, dtype=torch.int64, device="cpu", pin_memory=True)
        self.words = pinned.numpy()[8:]
        self.used = 0
        self.copies: deque[HostCopy] = deque()

    def is_free(self) -> bool:
        while self.copies and self.copies[0].ready():
            self.copies.popleft()
        return not self.copies


_lock, _moving = threading.RLock(), threading.RLock()
# The slabs that no thread is using at this moment. The last is the one that is being filled.
_slabs: list[_Slab] = []


def _slab_with_room(size: int) -> _Slab:
    """Take a slab out of the pool, so that no lock is held while CUDA is called."""
    with _lock:
        if _slabs and _slabs[-1].used + size <= len(_slabs[-1].words):
            return _slabs.pop()
        for at, slab in enumerate(_slabs):
            if size <= len(slab.words) and slab.is_free():
                slab.used = 0
                return _slabs.pop(at)
    return _Slab(max(size, SLAB_WORDS))


def to_host(values: Tensor) -> HostCopy:
    """Queue a copy of a float64 tensor on its device's current stream. It must not be empty."""
    size = values.numel()
    if not values.is_cuda:
        return HostCopy(values.cpu().numpy().reshape(-1).view(np.int64), values.device)
    slab = _slab_with_room(size)
    try:
        landing = slab.words[slab.used : slab.used + size]
        slab.used += size
        landing.fill(_MARKER)
        target = torch.from_numpy(landing.view(np.float64).reshape(values.shape))
        target.copy_(values, non_blocking=True)
        slab.copies.append(copy := HostCopy(landing, values.device))
        return copy
    finally:
        with _lock:
            _slabs.append(slab)


def bytes_to_host(values: Tensor, target: np.ndarray) -> HostCopy:
    """Queue a copy of a CUDA tensor. Its bytes are in `target` once the result is `ready`."""
    size = -(-len(target) // 8) + 1
    slab = _slab_with_room(size)
    try:
        words = slab.words[slab.used : slab.used + size]
        slab.used += size
        source, landing = words.view(np.uint8)[: len(target)], words[-1:]
        landing.fill(_MARKER)
        copy = _BytesCopy(landing, values.device, source, target)
        done = values.new_zeros(1, dtype=torch.int64)
        flat = values.contiguous().view(-1)
        # A lone element keeps whatever stride it had, and then cannot be viewed as bytes.
        octets = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
        torch.from_numpy(source).copy_(octets, non_blocking=True)
        torch.from_numpy(landing).copy_(done, non_blocking=True)
        slab.copies.append(copy)
        return copy
    finally:
        with _lock:
            _slabs.append(slab)


def number_to_host(value: Tensor) -> HostCopy:
    """Queue a copy of a tensor with one element, such as a loss scale, for `HostCopy.number`."""
    return to_host(value.detach().double().reshape(1))


class PendingAccumulators:
    """One copy of accumulators, one in each row, whose kernel is on the current stream."""

    __slots__ = ("_width", "copy")

    def __init__(self, accumulators: Tensor) -> None:
        self.copy, self._width = to_host(accumulators), accumulators.shape[1]

    def read(self, row: int) -> np.ndarray:
        return self.copy.read()[row * self._width : (row + 1) * self._width]


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy `host` to the device through pinned memory, since any other copy would block."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
