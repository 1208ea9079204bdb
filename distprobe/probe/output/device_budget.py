"""The limit on the device memory that the probes' copies of tensors may take together."""

import threading
import weakref

from torch import Tensor

from distprobe.probe.errors import ErrorReporter


class DeviceBudget:
    """Counts the copies that are held on a device. Tensors in host memory are not limited."""

    def __init__(self, limit: int, errors: ErrorReporter) -> None:
        self.limit = limit
        self._errors = errors
        self._held = 0
        self._lock = threading.RLock()

    @property
    def remedy(self) -> str:
        return f"device_budget is {self.limit:,} bytes; raise it, or select fewer names"

    def fits(self, like: Tensor, size: int) -> bool:
        """Whether there is room for `size` more bytes on the device of `like`."""
        return like.is_cpu or self._held + size <= self.limit

    def allows(self, like: Tensor, size: int, otherwise: str) -> bool:
        """`fits`, with a warning that starts with `otherwise` the first time that it is false."""
        if not (fits := self.fits(like, size)):
            self._errors.warn(
                otherwise,
                f"{otherwise}, as that takes {size:,} bytes of device memory: {self.remedy}",
            )
        return fits

    def hold(self, owner: object, size: int) -> None:
        """Count `size` bytes for as long as `owner` lives."""
        if size:
            self._count(size)
            weakref.finalize(owner, self._count, -size)

    def _count(self, size: int) -> None:
        with self._lock:
            self._held += size
