"""The errors that users meet. Each is one message with the cause and the remedy."""

import difflib
from collections.abc import Iterable


class DistprobeError(Exception):
    """Base of distprobe's errors. Commands print the message alone and exit 2."""


class ConfigError(DistprobeError, ValueError):
    """A key, flag or argument is wrong."""


class InputError(DistprobeError):
    """A run, checkpoint or data file cannot be used."""


class NonFiniteError(DistprobeError):
    """`stop_on_nan` ended the job."""


class DistprobeWarning(UserWarning):
    """Something was not captured or not read, and the work went on."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message that offers the nearest choice, or '' if none is near."""
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f"; did you mean {near[0]!r}?" if near else ""
