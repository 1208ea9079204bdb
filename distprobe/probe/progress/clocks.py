"""The two clocks that time a step: the host's, and that of a CUDA stream."""

import time
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Protocol

import torch

from distprobe.probe.graph_capture import CAPTURE


class StepClock(Protocol):
    def follow_stream(self) -> None:
        """Take later marks on the stream that is current now."""

    def mark(self) -> Any:
        """This moment, or None if it cannot be taken."""

    def is_ready(self, mark: Any) -> bool:
        """Whether `spans` can be asked about this mark and the earlier ones."""

    def spans(self, marks: Sequence[Any]) -> list[float] | None:
        """The seconds from each mark to the next, or None if they cannot be read."""

    def recycle(self, marks: Sequence[Any]) -> None:
        """These marks will not be read again."""


class HostClock:
    def follow_stream(self) -> None:
        """The host has no streams."""

    def mark(self) -> float:
        return time.perf_counter()

    def is_ready(self, mark: float) -> bool:
        return True

    def spans(self, marks: Sequence[float]) -> list[float]:
        return [end - start for start, end in pairwise(marks)]

    def recycle(self, marks: Sequence[float]) -> None:
        """Numbers are not worth keeping."""


class CudaClock:
    """Marks are CUDA events, which are read once the device has passed them. Nothing here waits.

    Only the job's own threads call it, since an event query from another thread would kill the
    capture of a CUDA graph. It makes no call during a capture, and none after CUDA has raised.
    """

    def __init__(self, device: torch.device, failed: Callable[[str], None]) -> None:
        self.device = device
        self._failed = failed
        self._broken = False
        self._stream: Any = None
        self._spare: list[Any] = []

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(*args)`, or None if CUDA must not be called now."""
        if self._broken or CAPTURE.graphs:
            return None
        try:
            # Native code can begin a capture that `CAPTURE` has not heard of.
            return None if torch.cuda.is_current_stream_capturing() else function(*args)
        except RuntimeError as error:
            # After a device-side assert every call raises. The job's own next call reports it.
            self._broken = True
            self._failed(str(error).partition("\n")[0])
            return None

    def follow_stream(self) -> None:
        self._stream = self.call(torch.cuda.current_stream, self.device) or self._stream

    def mark(self) -> Any:
        return self.call(self._record)

    def _record(self) -> Any:
        event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def is_ready(self, mark: Any) -> bool:
        return bool(self.call(mark.query)) or self._broken

    def spans(self, marks: Sequence[Any]) -> list[float] | None:
        spans: list[float] | None = self.call(self._elapsed, marks)
        return spans

    def _elapsed(self, marks: Sequence[Any]) -> list[float] | None:
        # A job that changes streams within a step can finish its events out of order.
        if not all(event.query() for event in marks):
            return None
        spans = [start.elapsed_time(end) / 1000 for start, end in pairwise(marks)]
        return spans if min(spans, default=0) >= 0 else None

    def recycle(self, marks: Sequence[Any]) -> None:
        self._spare += marks
