"""What `watch` knows of a job's loss, gradient norm and pace, from all its looks so far."""

import math
import re
from collections import deque
from dataclasses import dataclass, field

from distprobe.analysis.follow import Look
from distprobe.cli.output import number
from distprobe.format.wording import numbered

_LOSS = re.compile(r"logged/(.*\.|train(ing)?[/_])?loss( .*)?", re.IGNORECASE)
# Before clipping if that was captured, since it is the norm that a trainer logs.
_NORMS = ("global/unclipped_grad_norm", "global/grad_norm")
_MOST_BINS = 256
_STATES = {"missing": "not seen", "dead": "died"}


@dataclass
class Curve:
    """The last value of a curve, and its whole history in a bounded number of bins."""

    step: int | None = None
    value: float | None = None
    # Why the value is not the one that the job would log, such as "(incomplete)".
    caveat: str = ""
    _width: int = 1
    _bins: dict[int, float] = field(default_factory=dict)

    def add(self, step: int, value: float, tag: str) -> None:
        if self.step is not None and step <= self.step:
            # A restart repeats these steps.
            self._bins = {at: peak for at, peak in self._bins.items() if at < step // self._width}
        self.step, self.value, self.caveat = step, value, "".join(re.findall(r"\(.*\)$", tag))
        self._raise(step // self._width, value)
        if len(self._bins) > _MOST_BINS:
            finer, self._bins, self._width = self._bins, {}, 2 * self._width
            for at, peak in finer.items():
                self._raise(at // 2, peak)

    def _raise(self, at: int, value: float) -> None:
        height = value if math.isfinite(value) else math.inf
        self._bins[at] = max(self._bins.get(at, -math.inf), height)

    def peaks(self, most: int) -> list[float]:
        """The largest value in each of at most `most` parts, so that a spike shows."""
        bins = list(self._bins.values())
        n = min(most, len(bins))
        return [max(bins[i * len(bins) // n : (i + 1) * len(bins) // n]) for i in range(n)]

    def __str__(self) -> str:
        return f"{number(self.value)} {self.caveat}".strip()


class Progress:
    def __init__(self) -> None:
        self.loss, self.grad_norm = Curve(), Curve()
        # The last attempt's steps, each with when a rank said that it had got there.
        self._marks: deque[tuple[int | None, int, float]] = deque(maxlen=30)

    def update(self, look: Look) -> None:
        for point in look.new_points:
            losses = sorted(filter(_LOSS.fullmatch, point.values), key=len)
            norms = [tag for start in _NORMS for tag in point.values if tag.startswith(start)]
            for curve, tags in ((self.loss, losses), (self.grad_norm, norms)):
                if tags:
                    curve.add(point.step, point.values[tags[0]], tags[0])
        if self._marks and self._marks[-1][0] != look.attempt:
            self._marks.clear()
        if look.step is not None and not (self._marks and self._marks[-1][1] == look.step):
            self._marks.append((look.attempt, look.step, look.heard))

    @property
    def steps_per_second(self) -> float | None:
        if not self._marks:
            return None
        (_, first, began), (_, last, ended) = self._marks[0], self._marks[-1]
        return (last - first) / (ended - began) if ended - began > 5 else None


def rank_states(look: Look) -> list[tuple[str, bool]]:
    """A phrase for the ranks in each state, the fewest first, and whether that state is bad."""
    return [
        (
            f"{numbered('rank', ranks)} {_STATES.get(state, state)}",
            state not in ("running", "finished"),
        )
        for state, ranks in sorted(look.states.items(), key=lambda item: len(item[1]))
    ]
