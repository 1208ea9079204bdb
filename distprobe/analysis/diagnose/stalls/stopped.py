"""Where each rank stopped, whether it only waits there, and which ranks share a place."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from distprobe.format.attempts import RankRecord
from distprobe.format.folder import RunFolder
from distprobe.format.stalls.dumps import GIL_SECONDS, Collective, Dump, read_dumps
from distprobe.format.stalls.frames import own_frames, short
from distprobe.format.wording import numbered

_MOST_FRAMES, _MOST_GROUPS = 4, 6
_LOADING = re.compile(r"/torch/utils/data/")
_COMMUNICATING = re.compile(
    r"/torch/distributed/(distributed_c10d|_functional_collectives|pipelining/schedules)\.py"
    r"|/torch/nn/parallel/distributed\.py"
)
_BROKEN_COLLECTIVE = re.compile(r"Dist(Backend|Network)Error|gloo[/\\]|NCCL (error|communicator)")
# Slow work that is no hang, by the frames that it runs in.
_CHORES = {
    "compiling": re.compile(
        r"/torch/(_dynamo/convert_frame|utils/cpp_extension)\.py|/(triton/compiler|numba/core)/"
        r"| in (_?compile_fx_inner|benchmark_all_configs|_bench)$"
    ),
    "saving or loading": re.compile(
        r"/torch/(serialization\.py|distributed/checkpoint/)|/safetensors/"
    ),
}
# Between steps, a function's name is a sign too, unless it is the whole job's.
_NAMED_CHORES = {
    "saving": re.compile(r" in (?!\w*train(?!ed))\w*save\w*$"),
    "evaluating": re.compile(r" in (?!\w*train)(\w*_)?(eval|validat|predict)\w*$"),
}
_SHELL = re.compile(r"/(ipykernel|IPython|_pyrepl)/")
_SHELL_RUNS = re.compile(r" in run_?code$", re.MULTILINE)
_PHASES = {
    "data": "between steps",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
}


@dataclass(frozen=True)
class Stopped:
    """One rank, with the dump that shows where it stopped."""

    record: RankRecord
    # Its status, or "dead".
    state: str
    dump: Dump
    # For how long it is known to have made no progress.
    idle: float

    @property
    def rank(self) -> int:
        return self.record.rank

    @cached_property
    def loading(self) -> bool:
        return any(map(_LOADING.search, self.dump.stack))

    @cached_property
    def unfinished(self) -> Collective | None:
        return next((each for each in self.dump.collectives if not each.finished), None)

    @cached_property
    def waits(self) -> bool:
        """Whether it is held up by other ranks. On NCCL its stack may be anywhere meanwhile."""
        dump = self.dump
        if dump.reason == "failed":
            return bool(_BROKEN_COLLECTIVE.search(self.record.exception or ""))
        if dump.moving or dump.reason == "gil":
            return False
        if any(map(_COMMUNICATING.search, dump.stack[-1:])):
            return True
        return self.unfinished is not None and not self.loading

    @cached_property
    def waits_in(self) -> Collective | None:
        """gloo marks a collective that failed as finished, so then it is taken to be the last."""
        if self.waits and self.dump.reason == "failed":
            return self.unfinished or next(reversed(self.dump.collectives), None)
        return self.unfinished if self.waits else None

    @cached_property
    def chore(self) -> str:
        """What it is doing, if that is known to take long in a healthy job."""
        dump, signs = self.dump, {}
        if not self.loading:
            signs = _CHORES | (_NAMED_CHORES if dump.phase in ("data", "") else {})
        found = (chore for chore, sign in signs.items() if any(map(sign.search, dump.stack)))
        return next(found, "busy" if dump.moving else "")

    @property
    def in_a_shell(self) -> bool:
        """Whether it is a notebook or a prompt that waits for its user."""
        stack = "\n".join(self.dump.stack)
        return not stack or bool(_SHELL.search(stack) and not _SHELL_RUNS.search(stack))

    @property
    def doing(self) -> str:
        """Such as `in the forward pass of layers.3`."""
        dump = self.dump
        if dump.reason == "gil":
            return "in native code that holds the GIL"
        if self.loading:
            return "in its data loader"
        if self.chore and not self.waits:
            return self.chore
        where = _PHASES.get(dump.phase, "at an unknown place")
        if dump.module:
            return f"{where} of {dump.module}" if dump.phase == "forward" else f"in {dump.module}"
        return where

    @cached_property
    def frames(self) -> tuple[str, ...]:
        """The user's own frames, innermost last."""
        own = own_frames(self.dump.stack) or self.dump.stack[-1:]
        return tuple(map(short, own[-_MOST_FRAMES:]))

    @property
    def line(self) -> str:
        return self.frames[-1] if self.frames else "no Python frame"


def operation(collective: Collective) -> str:
    """The collective's name without its backend's."""
    return collective.operation.rpartition(":")[2].lstrip("_")


def _stopped(record: RankRecord, state: str, dumps: Sequence[Dump]) -> Stopped | None:
    current = [dump for dump in dumps if not dump.ended]
    if not current or state == "finished":
        return None
    first = current[0]
    if first.reason == "failed":
        # A rank that comes back from a stall fails at once if the others have given up on it.
        earlier = [dump for dump in dumps if dump.ended and dump.step == first.step]
        if earlier and first.idle_seconds < earlier[-1].idle_seconds / 10:
            first = earlier[-1] if Stopped(record, state, first, 0).waits else first
    idle = max(dump.idle_seconds for dump in (first, *current))
    if first.reason == "gil":
        idle = min(GIL_SECONDS, record.stall_seconds or 0)
        idle += max(0.0, time.time() - first.time)
    elif not first.ended:
        idle = max(idle, first.idle_seconds + record.updated - first.time)
    return Stopped(record, state, first, idle)


def read_stopped(folder: RunFolder, ranks: Iterable[tuple[RankRecord, str]]) -> list[Stopped]:
    """Those of the ranks, each given with its state, that have not gone on since a dump."""
    found = (
        _stopped(record, state, read_dumps(folder, record.attempt, record.rank))
        for record, state in ranks
    )
    return [each for each in found if each is not None]


@dataclass(frozen=True)
class StackGroup:
    """Ranks that stopped at the same place."""

    ranks: tuple[int, ...]
    step: int | None
    doing: str
    # The collective that they wait in, "the others" if it is not known, or empty.
    waits_for: str
    frames: tuple[str, ...]

    def __str__(self) -> str:
        step = "" if self.step is None else f"step {self.step}, "
        waiting = self.waits_for and f", waiting for {self.waits_for}"
        frames = " > ".join(self.frames)
        return f"{numbered('rank', self.ranks)}: {step}{self.doing}{waiting}: {frames}"


def stack_groups(stopped: Iterable[Stopped]) -> list[StackGroup]:
    """The ranks by where they stopped: the smallest group first, and then those that don't wait."""
    places = defaultdict(list)
    for each in stopped:
        waits_for = operation(each.waits_in) if each.waits_in else "the others" * each.waits
        places[each.dump.step, each.doing, waits_for, each.frames].append(each.rank)
    groups = [StackGroup(tuple(ranks), *place) for place, ranks in places.items()]
    return sorted(groups, key=lambda group: (len(group.ranks), bool(group.waits_for)))


def stack_lines(stopped: Iterable[Stopped]) -> list[str]:
    lines = list(map(str, stack_groups(stopped)))
    if (more := len(lines) - _MOST_GROUPS) > 0:
        lines[_MOST_GROUPS - 2 : -1] = [f"and {more + 1} more stacks, which the report lists"]
    return lines
