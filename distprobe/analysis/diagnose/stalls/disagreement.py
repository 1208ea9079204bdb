"""Finds ranks that called other collectives than their peers, and says which side departed."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache

from distprobe.analysis.diagnose.stalls.stopped import Stopped
from distprobe.format.errors import ConfigError
from distprobe.format.ranges import Ranges, parse_ranges
from distprobe.format.stalls.dumps import Collective

# The other collectives may take inputs of another size on each rank.
_SAME_SIZE = re.compile(
    r":_?(all_reduce|broadcast|reduce|all_?gather_(base|single)|reduce_scatter_(base|single))$"
)
_PHASES = ("", "data", "forward", "backward", "optimizer")


@dataclass(frozen=True)
class Side:
    """Ranks that called the same collective."""

    call: Collective
    ranks: Sequence[Stopped]
    # What the ranks' own histories say of the call. See `Collective.novelty`.
    novelties: frozenset[str]

    @property
    def progress(self) -> tuple[int, int]:
        dump = self.ranks[0].dump
        return dump.step or 0, _PHASES.index(dump.phase) if dump.phase in _PHASES else 0


@dataclass(frozen=True)
class Disagreement:
    odd: Side
    usual: Side
    # False if nothing tells which of the two sides departed.
    decided: bool


def _sides(calls: Iterable[tuple[Stopped, Collective]], key: Callable[..., Hashable]) -> list[Side]:
    alike = defaultdict(list)
    for rank, call in calls:
        alike[key(call)].append((rank, call))
    return [
        Side(pairs[0][1], [rank for rank, _ in pairs], frozenset(c.novelty for _, c in pairs))
        for pairs in alike.values()
    ]


def _judge(sides: list[Side]) -> Disagreement:
    """Ranks that broke their own order of collectives have departed, even if they are the many."""

    def suspicion(side: Side) -> tuple[object, ...]:
        return "order" in side.novelties, -len(side.ranks), any(side.novelties), side.progress

    odd, *others = sorted(sides, key=suspicion, reverse=True)
    usual = max(others, key=lambda side: len(side.ranks))
    return Disagreement(odd, usual, suspicion(odd) != suspicion(usual))


def _signature(call: Collective) -> Hashable:
    if not _SAME_SIZE.search(call.operation):
        return call.operation
    return call.operation, call.numel, call.inputs.partition("[")[0]


def mismatch(stopped: Sequence[Stopped]) -> Disagreement | None:
    """The earliest place in a group's sequence of collectives at which its ranks differ."""
    calls: dict[tuple[str, str, int], dict[int, tuple[Stopped, Collective]]] = defaultdict(dict)
    # `split_group` gives disjoint groups one name. A destroyed group's ranks are not known.
    by_ranks = all(each.dump.groups for each in stopped if each.dump.collectives)
    for each in stopped:
        for call in each.dump.collectives:
            ranks = each.dump.groups.get(call.group, "") if by_ranks else ""
            calls[call.group, ranks, call.number].setdefault(each.rank, (each, call))
    for key in sorted(calls, key=lambda key: key[-1]):
        if len(sides := _sides(calls[key].values(), _signature)) > 1:
            return _judge(sides)
    return None


@lru_cache(maxsize=1024)
def _members(text: str) -> Ranges:
    with suppress(ConfigError):
        return parse_ranges(text, "ranks")
    return Ranges(())


def deadlock(stopped: Sequence[Stopped]) -> Disagreement | None:
    """Ranks that each wait in a collective which some of the others never called."""
    last = {s.rank: {c.group: c.number for c in s.dump.collectives} for s in stopped}
    reached: dict[tuple[str, str], int] = {}

    def called_by_all(group: str, ranks: str) -> int:
        if (group, ranks) not in reached:
            members = [r for r in last if (r in _members(ranks) if ranks else group in last[r])]
            reached[group, ranks] = min((last[r].get(group, 0) for r in members), default=0)
        return reached[group, ranks]

    fronts = []
    for each in stopped:
        for call in each.dump.collectives:
            if call.number > called_by_all(call.group, each.dump.groups.get(call.group, "")):
                fronts.append((each, call))
                break
    sides = _sides(fronts, lambda call: (call.operation, call.line))
    sides = sides if len(sides) > 1 else _sides(fronts, lambda call: call.group)
    return _judge(sides) if len(sides) > 1 else None
