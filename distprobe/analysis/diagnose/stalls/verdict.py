"""Tells the ranks that caused a hang from those that only wait, and says what they did."""

from collections.abc import Sequence
from dataclasses import dataclass

from distprobe.analysis.diagnose.context import Limits
from distprobe.analysis.diagnose.stalls.disagreement import Disagreement, deadlock, mismatch
from distprobe.analysis.diagnose.stalls.stopped import Stopped, operation
from distprobe.format.stalls.dumps import Collective
from distprobe.format.stalls.frames import short
from distprobe.format.wording import numbered, some

# However fast the steps are, a shorter pause before the job's end is no stall.
LEAST_STALL = 2.0
_BRANCH = (
    "a condition on the rank's own data, such as an empty batch or an expert with no token",
    "code under `if rank == 0`, or an exception that was caught on this rank alone",
)
_SIZE = ("a tensor's shape or dtype depends on the rank's own data; pad it, or gather the sizes",)
_LOADER = ("a file or network read that never returns, or a deadlocked or dead loader worker",)
_STUCK = ("I/O, a lock or a loop that never ends at that line, or a faulty device",)
_SLOW = ("it needs longer than the collectives' timeout; raise that, or share the work out",)
_NETWORK = (
    "a kernel that never ends on one rank, or a fault of the network; see NCCL_DEBUG=INFO",
    "sends and receives that do not pair up",
)


@dataclass(frozen=True)
class Verdict:
    ranks: tuple[int, ...]
    message: str
    certain: bool
    causes: tuple[str, ...]
    step: int | None


def _ranks(stopped: Sequence[Stopped]) -> str:
    return numbered("rank", (each.rank for each in stopped))


def _first_step(stopped: Sequence[Stopped]) -> int | None:
    return min((each.dump.step for each in stopped if each.dump.step is not None), default=None)


def _reported_stall(each: Stopped) -> bool:
    if each.dump.reason == "gil":
        return each.idle >= (each.record.stall_seconds or 0)
    return each.dump.reason == "stall"


def _call(call: Collective, sized: bool = False) -> str:
    size = f" of {call.inputs}" if sized and call.inputs else ""
    return f"{operation(call)}{size}" + (call.line and f" at {short(call.line)}")


def never_arrived(waiting: Sequence[Stopped]) -> str:
    """In a chain of groups the ranks wait in several places, and then none is named."""
    places = {_call(each.waits_in) if each.waits_in else each.line for each in waiting}
    return f"never arrived {f'at {min(places)}' if len(places) == 1 else 'where the others wait'}"


def _skipped_units(odd: Stopped, usual: Stopped) -> list[str]:
    """The FSDP2 units that `usual` has run and `odd` has gone past."""
    own, theirs = odd.dump.modules_run, usual.dump.modules_run
    if odd.dump.step != usual.dump.step:
        return []
    if odd.dump.phase == "forward":
        theirs = theirs[: max((n for n, name in enumerate(theirs) if name in own), default=0)]
    return [name for name in dict.fromkeys(theirs) if name not in own]


def _of_disagreement(found: Disagreement) -> Verdict:
    odd, usual = found.odd, found.usual
    blamed, who, others = list(odd.ranks), _ranks(odd.ranks), _ranks(usual.ranks)
    instead = f"{_call(odd.call, True)}, where {others} called {_call(usual.call, True)}"
    causes: tuple[str, ...] = _BRANCH
    if skipped := _skipped_units(odd.ranks[0], usual.ranks[0]):
        text = f"{who} took another branch and skipped {some(skipped)}, which {others} ran"
        text += f"; it stopped at {odd.ranks[0].line}"
    elif not found.decided:
        blamed += usual.ranks
        text, causes = f"the ranks disagree: {who} called {instead}", _SIZE + _BRANCH
    elif (odd.call.operation, odd.call.line) == (usual.call.operation, usual.call.line) and (
        odd.call.inputs != usual.call.inputs and "order" not in odd.novelties
    ):
        sizes = f"{odd.call.inputs}, where {others} gave {usual.call.inputs}"
        text, causes = f"{who} called {_call(odd.call)} with another size: {sizes}", _SIZE
    elif "order" in odd.novelties or (
        "line" not in odd.novelties and odd.progress > usual.progress
    ):
        module = usual.ranks[0].dump.module
        inside = module and module != odd.ranks[0].dump.module
        what = f"took another branch and skipped {module}, with its" if inside else "skipped the"
        text = (
            f"{who} {what} {_call(usual.call)}, which {others} called, "
            f"and went on to {_call(odd.call)}"
        )
    else:
        text = f"{who} called another collective: {instead}"
    ranks = tuple(each.rank for each in blamed)
    return Verdict(ranks, text, True, causes, _first_step([*odd.ranks, *usual.ranks]))


def _of_unused(stopped: Sequence[Stopped], world_size: int) -> Verdict | None:
    """DDP raises at the next forward pass if a rank left some parameters out of its backward."""
    odd = [each for each in stopped if each.dump.modules_unused]
    others = [each for each in stopped if not each.dump.modules_unused]
    if not odd or len(odd) == world_size or not any(each.waits for each in others):
        return None
    return Verdict(
        tuple(each.rank for each in odd),
        f"{_ranks(odd)} took another branch and skipped {some(odd[0].dump.modules_unused)} in the "
        f"model that is called at {odd[0].line}, so DDP never reduced those gradients",
        True,
        (*_BRANCH, "if that is meant, give DDP find_unused_parameters=True"),
        _first_step(stopped),
    )


def _of_stuck(
    stuck: Sequence[Stopped], waiting: Sequence[Stopped], limits: Limits
) -> Verdict | None:
    gave_up = any(each.state in ("failed", "dead") for each in waiting)
    overdue = max(each.idle for each in (*stuck, *waiting)) > limits["patience"]
    blamed = [each for each in stuck if not each.chore] or (stuck if gave_up or overdue else [])
    if not blamed:
        return None
    first, over = blamed[0], any(each.state != "running" for each in (*stuck, *waiting))
    alike = all((each.doing, each.line) == (first.doing, first.line) for each in blamed)
    subject = "it" if len(blamed) == 1 else "each" if alike else f"rank {first.rank}"
    place = f"{subject} {'was' if over else 'is'} {first.doing}, at {first.line}"
    if waiting:
        text = f"{never_arrived(waiting)}; {place}"
    elif first.record.first_step is None or first.in_a_shell or not _reported_stall(first):
        return None
    else:
        text = f"stopped making progress; {place}"
    return Verdict(
        tuple(each.rank for each in blamed),
        f"{_ranks(blamed)} {text}",
        first.loading or (bool(waiting) and (over or overdue or first.dump.phase != "data")),
        _LOADER if first.loading else _SLOW if first.chore else _STUCK,
        _first_step(blamed) if first.dump.step is not None else _first_step(waiting),
    )


def _of_all_waiting(
    waiting: Sequence[Stopped], finished: Sequence[int], limits: Limits
) -> Verdict | None:
    first, step = waiting[0], _first_step(waiting)
    where = _call(first.waits_in) if first.waits_in else first.line
    if finished:
        text = f"{numbered('rank', finished)} ended before the others, and never arrived at {where}"
        return Verdict(tuple(finished), text, True, ("it had fewer batches than they",), step)
    over = any(each.state in ("failed", "dead") for each in waiting)
    certain = over or first.idle > limits["patience"]
    if not certain and any(each.chore for each in waiting):
        return None
    text = f"every rank waits, and none is seen to be behind; rank {first.rank} waits in {where}"
    return Verdict((), text, certain, _NETWORK, step)


def _has_stalled(each: Stopped, limits: Limits) -> bool:
    usual = each.dump.step_seconds
    long = usual is not None and each.idle > max(LEAST_STALL, limits["stall"] * usual)
    return long or _reported_stall(each)


def explain(stopped: Sequence[Stopped], others: dict[int, str], limits: Limits) -> Verdict | None:
    """Why the job hangs, or None if the dumps show no hang or not who caused it.

    `others` has the state of each rank that has no current dump.
    """
    stalled = any(_has_stalled(each, limits) for each in stopped)
    waiting = [each for each in stopped if each.waits]
    gave_up = any(each.state in ("failed", "dead") for each in waiting)
    # A running rank with no dump is making progress, or is about to write one.
    if not (stalled or gave_up) or ("running" in others.values() and not gave_up):
        return None
    if unused := _of_unused(stopped, len(stopped) + len(others)):
        return unused
    if found := mismatch(stopped):
        return _of_disagreement(found)
    working = [each for each in stopped if not each.waits]
    finished = [rank for rank, state in others.items() if state == "finished"]
    if not working and (found := deadlock(stopped)):
        return _of_disagreement(found)
    # A rank that raised an error of its own, or is gone, is the cause and no hang.
    if not stalled or any(each.dump.reason == "failed" for each in working):
        return None
    if len(finished) < len(others):
        working = [each for each in working if _has_stalled(each, limits) and not each.chore]
        return _of_stuck(working, waiting, limits) if working and waiting else None
    if working:
        return _of_stuck(working, waiting, limits)
    return _of_all_waiting(waiting, finished, limits)
