"""Carries records from a device to the host, in one copy that nothing on the device waits for."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Outbox:
    """One device's records, from the first `put` until they are read."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._size = device, 0
        # Kept until the copy has ended, so that the allocator cannot hand their memory out.
        self._records: list[Tensor] = []
        self._written: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self._copied: torch.cuda.Event | None = None
        self._host: Tensor | None = None

    def put(self, records: Tensor) -> list["Receipt"]:
        """Take records, one to a row, that the current stream has been told to write."""
        if self._device.type == "cuda":
            # An event now, not at `send`, which would also wait for whatever came after, and
            # that may be a collective that never ends.
            stream = torch.cuda.current_stream(self._device)
            self._written[stream] = stream.record_event()
        start, width = self._size, records.shape[1]
        self._records.append(records.view(-1))
        self._size += records.numel()
        return [Receipt(self, at, at + width) for at in range(start, self._size, width)]

    def send(self) -> None:
        """Start the copy. Any thread may call this."""
        if self._device.type != "cuda":
            return
        # The device comes first: on a new thread, leaving the stream would open a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(own := own_stream(self._device)):
            for event in self._written.values():
                own.wait_event(event)
            self._host = torch.empty(self._size, dtype=torch.float64, device="cpu", pin_memory=True)
            self._host.copy_(torch.cat(self._records), non_blocking=True)
            self._copied = own.record_event(torch.cuda.Event(blocking=True))

    def ready(self) -> bool:
        if self._copied is None:
            return True
        with torch.cuda.device(self._device):
            return self._copied.query()

    @functools.cached_property
    def values(self) -> np.ndarray:
        """All the records, end to end. Waits for the copy."""
        if self._copied is not None:
            with torch.cuda.device(self._device):
                self._copied.synchronize()
        host = torch.cat(self._records).cpu() if self._host is None else self._host
        self._records = []
        return host.numpy()


class Receipt(NamedTuple):
    outbox: Outbox
    start: int
    stop: int

    def read(self) -> np.ndarray:
        return self.outbox.values[self.start : self.stop]


@functools.cache
def own_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """A copy on the device. From memory that is not pinned, it would wait for the stream."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
