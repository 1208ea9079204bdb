"""A series of values as one line of bars."""

import math
from collections.abc import Sequence

from distprobe.cli.output import printable

_BARS = "▁▂▃▄▅▆▇█"
_ASCII_BARS = "_.-:=+*#"
# A series that moves by less than this factor is not drawn over the full height.
_LEAST_SWING = math.log(1.25)


def heights(values: Sequence[float]) -> tuple[list[float], float]:
    """Heights from 0 to 1, on a log scale if all are positive, and the swing that they span."""
    if min(values) > 0:
        levels = [math.log(value) for value in values]
    else:
        top = max(map(abs, values)) or 1.0
        levels = [value / top for value in values]
    low, swing = min(levels), max(levels) - min(levels)
    return [(level - low) / max(swing, _LEAST_SWING) for level in levels], swing


def sparkline(values: Sequence[float | None]) -> str:
    """A bar for each value, a space for None, and `!` for NaN or Inf."""
    bars = _BARS if printable(_BARS) == _BARS else _ASCII_BARS
    finite = {i: x for i, x in enumerate(values) if x is not None and math.isfinite(x)}
    cells = [" " if value is None else "!" for value in values]
    for place, height in zip(finite, heights([*finite.values()])[0] if finite else (), strict=True):
        cells[place] = bars[round(height * (len(bars) - 1))]
    return "".join(cells)
