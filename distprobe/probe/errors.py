"""What happens when distprobe itself goes wrong: one warning, and the job goes on."""

import re
import sys
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distprobe.format.attempts import RankRecord
from distprobe.format.errors import ConfigError, DistprobeError, DistprobeWarning, NonFiniteError
from distprobe.probe import torch_private
from distprobe.probe.graph_capture import CAPTURE

MAX_WARNINGS = 100
# How many different errors are reported for one activity, such as "write a shard".
MAX_ERRORS_EACH = 5
_MAX_TRACEBACK_CHARACTERS = 8000


def traceback_text(error: BaseException) -> str:
    """The traceback as Python prints it, with its middle cut out if it is very long."""
    text, half = "".join(traceback.format_exception(error)), _MAX_TRACEBACK_CHARACTERS // 2
    return text if len(text) <= 2 * half else f"{text[:half]}\n[...]\n{text[-half:]}"


def cause_of(error: BaseException) -> BaseException:
    """Hydra and mp.spawn catch the job's exception, and then call sys.exit(1)."""
    return error.__context__ or error if isinstance(error, SystemExit) else error


def exception_texts(error: BaseException) -> tuple[str, str]:
    """The type and message of the exception that ended a job, and its whole traceback."""
    summary = "".join(traceback.format_exception_only(cause_of(error))).strip()
    return summary[: _MAX_TRACEBACK_CHARACTERS // 4], traceback_text(error)


def _signature(error: BaseException) -> str:
    """What stays the same when an error recurs: not its step numbers, addresses or file names."""
    message = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return f"{type(error).__name__} {re.sub(r'0x[0-9a-f]+|[0-9]+', '', message)}"


class ErrorReporter:
    """Warns once of each topic, and keeps the warnings and tracebacks in the rank's record."""

    def __init__(self, record: RankRecord, raise_errors: bool) -> None:
        self._record = record
        self._raise_errors = raise_errors
        self._topics: set[str] = set()
        self._signatures: dict[str, set[str]] = defaultdict(set)
        self._deferred: BaseException | None = None

    def note(self, topic: str, message: str) -> bool:
        """Keep `message` in the rank's record, unless `topic` has one. Returns whether it did."""
        if topic in self._topics or len(self._topics) >= MAX_WARNINGS:
            return False
        self._topics.add(topic)
        if len(self._topics) == MAX_WARNINGS:
            message += f" (this is warning {MAX_WARNINGS}, and later ones are left out)"
        self._record.warnings.append(message)
        return True

    def warn(self, topic: str, message: str) -> None:
        """Note `message` and show it, unless `topic` has had its warning."""
        if not self.note(topic, message):
            return
        text = f"distprobe, rank {self._record.rank}: {self._record.warnings[-1]}"
        try:
            warnings.warn_explicit(text, DistprobeWarning, "distprobe", 0)
        except Exception:
            # The job turns warnings into errors or has closed stderr, and ours must not end it.
            with suppress(OSError, ValueError):
                print(text, file=sys.stderr)

    def report(self, doing: str, error: Exception, detail: str = "") -> None:
        """Deal with an error on the job's own thread: raise it if it should end the job."""
        if self._raise_errors or isinstance(error, ConfigError | NonFiniteError):
            raise error
        self._warn_of(doing, error, detail)

    def report_later(self, doing: str, error: BaseException) -> None:
        """Deal with an error on a thread of ours, where raising it would not stop the job."""
        if self._raise_errors:
            self._deferred = self._deferred or error
        else:
            self._warn_of(doing, error, "")

    def _warn_of(self, doing: str, error: BaseException, detail: str) -> None:
        if len(self._topics) >= MAX_WARNINGS:
            return
        seen, signature = self._signatures[doing], _signature(error)
        if signature in seen or len(seen) >= MAX_ERRORS_EACH:
            return
        seen.add(signature)
        self._record.tracebacks.append(f"could not {doing}:\n{traceback_text(error)}")
        cause = error if isinstance(error, DistprobeError) else f"{type(error).__name__}: {error}"
        self.warn(
            f"{doing} {signature}", f"could not {doing}{detail}, and the job goes on: {cause}"
        )

    def raise_deferred(self) -> None:
        """With `on_error=raise`, raise the first error that one of our threads has met."""
        error, self._deferred = self._deferred, None
        if error is not None:
            raise error

    def guarded(self, doing: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap `function` as a hook whose errors are reported, and that torch.compile skips.

        It does nothing while the job captures a CUDA graph.
        """

        def hook(*args: Any) -> Any:
            if CAPTURE.graphs or CAPTURE.inferring_shapes:
                CAPTURE.missed.add(doing)
                return None
            try:
                return function(*args)
            except Exception as error:
                self.report(doing, error)
                return None

        torch_private.never_compile_alone(hook)
        return hook
