"""What a row holds beyond the basic statistics."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral
from typing import Any

from distprobe.format.errors import ConfigError

MAX_SKETCH = 4096


@dataclass(frozen=True)
class StatsOptions:
    histogram: bool = True
    sketch: int = 64
    bounds: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.histogram, bool):
            raise ConfigError(f"histogram is {self.histogram!r}; expected true or false")
        size: Any = self.sketch
        if size is True or not isinstance(size, Integral) or not 0 <= int(size) <= MAX_SKETCH:
            raise ConfigError(
                f"sketch is {size!r}; expected its length, from 1 to {MAX_SKETCH} "
                "(64 by default), or 0 to turn it off"
            )
        object.__setattr__(self, "sketch", int(size))
        object.__setattr__(self, "bounds", _edges(self.bounds))


def _edges(bounds: Any) -> tuple[float, ...]:
    if bounds is None:
        return ()
    problem = ConfigError(
        f"bounds is {bounds!r}; expected a list of finite numbers in rising order, "
        "such as [-1, 0, 1]"
    )
    if isinstance(bounds, str | bytes) or not isinstance(bounds, Iterable):
        raise problem
    try:
        edges = tuple(float(edge) for edge in bounds)
    except (TypeError, ValueError, OverflowError):
        raise problem from None
    if not all(map(math.isfinite, edges)) or any(a >= b for a, b in pairwise(edges)):
        raise problem
    return edges
