"""Patterns on tensor and module names: globs, or `re:` and a regular expression."""

import fnmatch
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from distprobe.format.errors import ConfigError
from distprobe.format.names import unwrapped

MAX_LENGTH = 4096
MAX_ALTERNATIVES = 1024
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


@dataclass(frozen=True)
class Pattern:
    """Matches a whole name, or a parent of it: `layers.3` takes `layers.3.mlp`, not `layers.30`."""

    text: str
    regex: re.Pattern[str]

    def names(self, name: str) -> bool:
        """Whether the pattern matches `name` itself."""
        return name == self.text or self.regex.fullmatch(name) is not None

    def covers(self, name: str) -> bool:
        """Whether the pattern matches `name` or a module that contains it."""
        parts = name.split(".")
        return any(self.names(".".join(parts[:end])) for end in range(len(parts), 0, -1))


def _alternatives(glob: str, key: str) -> list[str]:
    """Expand the braces in a glob, so that `{q,k}_proj` gives `q_proj` and `k_proj`."""
    done, pending = [], [glob]
    while pending:
        text = pending.pop()
        if found := _BRACES.search(text):
            pending += [
                text[: found.start()] + p + text[found.end() :] for p in found[1].split(",")
            ]
        else:
            done.append(text)
        if len(done) + len(pending) > MAX_ALTERNATIVES:
            raise ConfigError(f"{key} {glob[:60]!r} has over {MAX_ALTERNATIVES} alternatives")
    return done


def _pattern(text: str, key: str) -> Pattern:
    if not text or len(text) > MAX_LENGTH:
        raise ConfigError(f"{key}: a pattern must have 1 to {MAX_LENGTH} characters")
    if text.startswith("re:"):
        source = text[3:]
    else:
        globs = _alternatives(text, key)
        source = "|".join(map(fnmatch.translate, dict.fromkeys([*globs, *map(unwrapped, globs)])))
    try:
        return Pattern(text, re.compile(source))
    except (re.error, RecursionError, OverflowError) as error:
        raise ConfigError(f"{key} {text[:60]!r} is not a valid pattern: {error}") from None


def _split(text: str) -> list[str]:
    """Split a list of globs at the commas outside braces and brackets."""
    if text.startswith("re:"):
        return [text]
    parts, depth = [""], 0
    for char in text:
        depth += (char in "{[") - (char in "}]")
        if char == "," and depth == 0:
            parts.append("")
        else:
            parts[-1] += char
    return [part.strip() for part in parts]


def parse_patterns(value: Any, key: str) -> tuple[Pattern, ...]:
    """Read nothing, a pattern, comma-separated globs or a list. `key` names it in errors."""
    if value is None:
        return ()
    listed = isinstance(value, Iterable) and not isinstance(value, str)
    items = list(value) if listed else _split(value) if isinstance(value, str) else [value]
    for item in items:
        # `include=0` means the first module of a Sequential.
        if not isinstance(item, str | int) or isinstance(item, bool):
            raise ConfigError(f"{key} takes names or patterns as text, not {item!r}")
    return tuple(_pattern(str(item), key) for item in items)
