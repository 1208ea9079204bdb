"""The problems that `verify` reports, and the exceptions that readers raise for them."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from distprobe.format.errors import InputError

FAILS_CHECKSUM = "fails the CRC-32 that was saved with it"


@dataclass(frozen=True)
class Problem:
    """One fault in one file. `path` is relative to the checkpoint. Only an error fails `verify`."""

    problem: str
    path: str
    message: str
    tensor: str | None = None
    severity: str = "error"

    def __str__(self) -> str:
        return f"{self.path}: {self.message}"

    @property
    def hides_tensors(self) -> bool:
        """False for a failed checksum: the file is damaged, but all of it can still be read."""
        return FAILS_CHECKSUM not in self.message


class Unreadable(InputError):
    """Raised when a file cannot be parsed. `problem` is the kind that `verify` reports."""

    def __init__(self, problem: str, message: str) -> None:
        super().__init__(message)
        self.problem = problem

    def at(self, path: str) -> Problem:
        return Problem(self.problem, path, str(self))


class Unsupported(Unreadable):
    """Raised for tensors in a form that no reader opens. The file may well be sound."""

    def __init__(self, reason: str) -> None:
        super().__init__("unsupported", f"{reason}, so its tensors were not checked")
        self.reason = reason

    def at(self, path: str) -> Problem:
        return Problem(self.problem, path, str(self), severity="warning")


class OverLimit(Unreadable):
    """Raised for a pickle that would take too much time or memory to read."""

    def __init__(self, reason: str) -> None:
        super().__init__("corrupt", f"{reason}; save the tensors apart from other data")
        self.reason = reason


def corrupt(found: str) -> Unreadable:
    return Unreadable("corrupt", f"{found}; restore the file or save it again")


def truncated(found: str) -> Unreadable:
    return Unreadable("truncated", f"{found}; the save or copy was cut short, so repeat it")


def unsupported(found: str) -> Unreadable:
    return Unsupported(found)


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Turn the errors that malformed data causes in a parser into one `corrupt` problem."""
    try:
        yield
    except Unreadable:
        raise
    except (
        InputError,
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        ArithmeticError,
        EOFError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise corrupt(f"{what} is malformed ({str(error)[:80]})") from None
    except RecursionError:
        raise corrupt(f"{what} is nested too deeply") from None
    except MemoryError:
        raise OverLimit(f"{what} does not fit in memory") from None


@contextmanager
def collect_problems(problems: list[Problem], path: str) -> Iterator[None]:
    """Add a failure to read `path` to `problems`, and go on after the block."""
    try:
        yield
    except Unreadable as error:
        problems.append(error.at(path))
    except FileNotFoundError:
        problems.append(Problem("missing_file", path, "the file is not there; restore it"))
    except OSError as error:
        message = f"cannot be read: {error.strerror or error}; check its permissions and its disk"
        problems.append(Problem("unreadable", path, message))
