"""Copies between a device and the host that never make the job's own stream wait."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class DeviceToHostCopy:
    """Gathers the accumulators on one device, and brings them to the host in a single copy.

    Call `put` any number of times, then `send` once, and then read `values`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._size = device, 0
        # Kept until the copy has ended, so that the allocator cannot hand their memory out.
        self._accumulators: list[Tensor] = []
        self._written: dict[torch.cuda.Stream, torch.cuda.Event] = {}
        self._copied: torch.cuda.Event | None = None
        self._host: Tensor | None = None

    def put(self, accumulators: Tensor) -> list["PendingAccumulator"]:
        """Add accumulators, one in each row, whose kernel is queued on the current stream."""
        if self._device.type == "cuda":
            # An event now, not at `send`, which would also wait for whatever came after, and
            # that may be a collective that never ends.
            stream = torch.cuda.current_stream(self._device)
            self._written[stream] = stream.record_event()
        start, width = self._size, accumulators.shape[1]
        self._accumulators.append(accumulators.view(-1))
        self._size += accumulators.numel()
        return [PendingAccumulator(self, at, at + width) for at in range(start, self._size, width)]

    def send(self) -> None:
        """Start the copy. Any thread may call this."""
        if self._device.type != "cuda":
            return
        # The device comes first: on a new thread, leaving the stream would open a context on GPU 0.
        with torch.cuda.device(self._device), torch.cuda.stream(own := own_stream(self._device)):
            for event in self._written.values():
                own.wait_event(event)
            self._host = torch.empty(self._size, dtype=torch.float64, device="cpu", pin_memory=True)
            self._host.copy_(torch.cat(self._accumulators), non_blocking=True)
            self._copied = own.record_event(torch.cuda.Event(blocking=True))

    def ready(self) -> bool:
        if self._copied is None:
            return True
        with torch.cuda.device(self._device):
            return self._copied.query()

    @functools.cached_property
    def values(self) -> np.ndarray:
        """All the accumulators, end to end. Waits for the copy."""
        if self._copied is not None:
            with torch.cuda.device(self._device):
                self._copied.synchronize()
        host = torch.cat(self._accumulators).cpu() if self._host is None else self._host
        self._accumulators = []
        return host.numpy()


class PendingAccumulator(NamedTuple):
    """Where one accumulator will lie in a `DeviceToHostCopy` once that has finished."""

    copy: DeviceToHostCopy
    start: int
    stop: int

    def read(self) -> np.ndarray:
        return self.copy.values[self.start : self.stop]


@functools.cache
def own_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def upload(host: Tensor, device: torch.device) -> Tensor:
    """Copy `host` to the device through pinned memory, since any other copy would block."""
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host
