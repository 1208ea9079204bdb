"""`attempts/NNNN/stacks/`: where each rank was when it stalled, was terminated or failed."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from distprobe.format.atomic import write_json
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder
from distprobe.format.stalls.frames import main_stack, without_ours
from distprobe.format.text import read_json
from distprobe.format.typed import typed

# torchrun's SIGKILL follows its SIGTERM by 30 s, and a held GIL must be on record by then.
GIL_SECONDS = 10.0


@dataclass(frozen=True)
class Collective:
    """One entry of torch's flight recorder."""

    # The name of its process group, and its number there, which is the same on all the ranks.
    group: str
    number: int
    # Such as `nccl:all_reduce`, and its inputs, such as `Float[8, 32]`.
    operation: str
    inputs: str
    numel: int
    # The user's line that issued it.
    line: str
    # On gloo this is also true of one that failed.
    finished: bool
    # "line" if the recorder has no earlier call from this stack, "order" if it has none that came
    # after the same collective as this one did, "size" if none had this size, and else empty.
    novelty: str = ""


@dataclass(frozen=True)
class Dump:
    # "stall", "terminated", "failed", or "gil" if native code kept Python's threads from running.
    reason: str
    # Seconds since the epoch, by the rank's own clock.
    time: float
    # The training thread's frames, outermost first.
    stack: list[str]
    # How long the rank had begun or ended no pass or update, and how long its steps usually take.
    idle_seconds: float = 0.0
    step_seconds: float | None = None
    step: int | None = None
    phase: str = ""
    # The innermost module whose call is on the stack.
    module: str = ""
    # Whether the stack kept changing, so that the rank was busy and not blocked.
    moving: bool = False
    # Whether the rank has made progress since.
    ended: bool = False
    # The other threads' frames, by their names.
    threads: dict[str, list[str]] = field(default_factory=dict)
    # The FSDP2 units that have run in this step, and the modules that DDP says got no gradient.
    modules_run: list[str] = field(default_factory=list)
    modules_unused: list[str] = field(default_factory=list)
    # The latest collectives of each group, oldest first, and each group's ranks in range syntax.
    collectives: list[Collective] = field(default_factory=list)
    groups: dict[str, str] = field(default_factory=dict)


def dumps_path(folder: RunFolder, attempt: int, rank: int) -> Path:
    return folder.attempt(attempt) / "stacks" / f"rank-{rank:05d}.json"


def gil_path(folder: RunFolder, attempt: int, rank: int) -> Path:
    """faulthandler writes here. The file is empty unless the GIL is held at this moment."""
    return dumps_path(folder, attempt, rank).with_suffix(".txt")


def write_dumps(path: Path, dumps: list[Dump]) -> None:
    path.parent.mkdir(exist_ok=True)
    write_json(path, [asdict(dump) for dump in dumps])


@lru_cache(maxsize=16384)
def _collective(*items: tuple[str, Any]) -> Collective:
    """The ranks of a group list the same collectives, so each is checked once."""
    collective: Collective = typed(Collective, dict(items), "a collective")
    return collective


def _dump(stored: Any) -> Dump:
    collectives = [_collective(*each.items()) for each in stored.pop("collectives", ())]
    dump: Dump = typed(Dump, stored, "a dump")
    return replace(dump, collectives=collectives)


def read_dumps(folder: RunFolder, attempt: int, rank: int) -> list[Dump]:
    """A rank's dumps, oldest first. A damaged file counts as none."""
    dumps: list[Dump] = []
    path, text = dumps_path(folder, attempt, rank), gil_path(folder, attempt, rank)
    with suppress(InputError, ValueError, TypeError, AttributeError):
        dumps = list(map(_dump, read_json(path))) if path.exists() else []
    with suppress(OSError):
        if stack := without_ours(main_stack(text.read_text(errors="replace"))):
            dumps.append(Dump("gil", text.stat().st_mtime, stack))
    return dumps
