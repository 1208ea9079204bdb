"""What happens when distprobe itself goes wrong: one warning, and the job goes on."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

from distprobe.format.attempts import RankRecord
from distprobe.format.errors import ConfigError, DistprobeError, DistprobeWarning, NonFiniteError
from distprobe.probe import torch_private

MAX_WARNINGS = 100


class ErrorReporter:
    """Warns once of each topic, and keeps the warnings in the rank's record."""

    def __init__(self, record: RankRecord, raise_errors: bool) -> None:
        self._record = record
        self._raise_errors = raise_errors
        self._topics: set[str] = set()
        self._deferred: Exception | None = None

    def warn(self, topic: str, message: str) -> None:
        if topic in self._topics or len(self._topics) >= MAX_WARNINGS:
            return
        self._topics.add(topic)
        self._record.warnings.append(message)
        text = f"distprobe, rank {self._record.rank}: {message}"
        try:
            warnings.warn_explicit(text, DistprobeWarning, "distprobe", 0)
        except DistprobeWarning:
            # The job turns warnings into errors, and ours must not end it.
            print(text, file=sys.stderr)

    def report(self, doing: str, error: Exception, detail: str = "") -> None:
        """Deal with an error on the job's own thread."""
        if self._raise_errors or isinstance(error, ConfigError | NonFiniteError):
            raise error
        cause = error if isinstance(error, DistprobeError) else f"{type(error).__name__}: {error}"
        self.warn(doing, f"could not {doing}{detail}, and the job goes on: {cause}")

    def report_later(self, doing: str, error: Exception) -> None:
        """Deal with an error on a thread of ours, where raising it would not stop the job."""
        if self._raise_errors:
            self._deferred = error
        else:
            self.report(doing, error)

    def raise_deferred(self) -> None:
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error

    def guarded(self, doing: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function` as a hook: its errors are dealt with, and torch.compile leaves it alone."""

        def hook(*args: Any) -> Any:
            try:
                return function(*args)
            except Exception as error:
                self.report(doing, error)
                return None

        torch_private.never_compile_alone(hook)
        return hook
