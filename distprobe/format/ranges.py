"""Sets of steps or ranks in Slurm's array syntax: `7`, `0-3`, `0-99:10`, `100-`, `0,5,9`."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from distprobe.format.errors import ConfigError

MAX_PARTS = 10_000
_OPEN = 10**18
_PART = re.compile(r"([0-9]{1,18})(?:\s*(-)\s*([0-9]{1,18})?(?:\s*:\s*([0-9]{1,18}))?)?")


@dataclass(frozen=True)
class Ranges:
    """A set of whole numbers, whose memory does not depend on how many it holds."""

    parts: tuple[range, ...]

    def __contains__(self, number: int) -> bool:
        return any(number in part for part in self.parts)

    def __str__(self) -> str:
        return "all" if self == ALL else ",".join(map(_text, self.parts))

    @property
    def highest_named(self) -> int:
        """The highest number that was spelt out. An open range names only its start."""
        return max(part.start if part.stop > _OPEN else part[-1] for part in self.parts)


ALL = Ranges((range(_OPEN + 1),))


def _text(part: range) -> str:
    if len(part) == 1:
        return str(part.start)
    end = "" if part.stop > _OPEN else part[-1]
    return f"{part.start}-{end}" + (f":{part.step}" if part.step > 1 else "")


def _part(text: str, key: str) -> range:
    if text == "all":
        return ALL.parts[0]
    found = _PART.fullmatch(text)
    if not found:
        raise ConfigError(
            f"{key}: cannot read {text[:60]!r}; write all, 7, 0-3, 0-99:10, 100-, 0-:10 or 0,5,9"
        )
    start, stride = int(found[1]), int(found[4] or 1)
    end = int(found[3]) if found[3] else _OPEN if found[2] else start
    if end < start:
        raise ConfigError(f"{key}: the range {text!r} runs backward; did you mean '{end}-{start}'?")
    if stride == 0:
        raise ConfigError(f"{key}: the stride in {text!r} is 0; it must be 1 or more")
    return range(start, end + 1, stride)


def _texts(item: Any) -> list[str]:
    if isinstance(item, str):
        return item.strip().removeprefix("[").removesuffix("]").split(",")
    if isinstance(item, range) and item and item.step > 0:
        return [f"{item.start}-{item[-1]}:{item.step}"]
    is_integer = hasattr(item, "__index__") and not isinstance(item, bool)
    return [str(operator.index(item)) if is_integer else repr(item)]


def parse_ranges(value: Any, key: str) -> Ranges:
    """Read a number, a `range`, range text or a list of those. `key` names it in errors."""
    if isinstance(value, Ranges):
        return value
    single = isinstance(value, str | range) or not isinstance(value, Iterable)
    parts = []
    for item in [value] if single else value:
        for text in _texts(item):
            parts.append(_part(text.strip(), key))
            if len(parts) > MAX_PARTS:
                raise ConfigError(f"{key} has over {MAX_PARTS} parts; use ranges such as 0-99:10")
    if not parts:
        raise ConfigError(f"{key} is empty and selects nothing; write all, 7, 0-3 or 0-:10")
    return ALL if ALL.parts[0] in parts else Ranges(tuple(dict.fromkeys(parts)))


def format_numbers(numbers: Iterable[int]) -> str:
    """`[0, 1, 2, 5]` as `0-2,5`."""
    runs = groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in run] for _, run in runs)
    return ",".join(_text(range(span[0], span[-1] + 1)) for span in spans)
