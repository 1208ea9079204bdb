"""What each attempt was asked to do, and how each of its ranks ended."""

from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from distprobe.format.atomic import write_json
from distprobe.format.errors import InputError
from distprobe.format.folder import RunFolder
from distprobe.format.text import read_json
from distprobe.format.typed import typed


@dataclass(frozen=True)
class AttemptRecord:
    """`attempts/NNNN/attempt.json`, written by the first rank to arrive."""

    attempt: int
    world_size: int
    # Ranks of one launch share this token, which is how they find the same attempt.
    launch: str = ""
    started: str = ""
    command: list[str] = field(default_factory=list)
    config: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    # The ranks that some probe selects, in range syntax. Rows are expected from these only.
    ranks: str = "all"
    # True if the flight recorder held rows back, so that absent rows do not count as missing.
    flight_recorder: bool = False
    # job_id, nodes and restart_count, under Slurm.
    slurm: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Move:
    """A rename of a saved file or of a folder around it, with paths as the run names them."""

    time: float
    source: str
    target: str


@dataclass
class RankRecord:
    """`attempts/NNNN/rank-NNNNN.json`: one rank's plan, rewritten as the rank goes on."""

    attempt: int
    rank: int
    host: str = ""
    pid: int = 0
    # "running" until the rank says otherwise: "finished", "failed" or "terminated".
    status: str = "running"
    # Seconds since the epoch when this record was written.
    updated: float = 0.0
    # For each probe that selects this rank: its kind, steps, ranks, patterns and options.
    plan: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The plans that `distprobe steer` replaced: each a `plan`, and the step `until` which it held.
    earlier_plans: list[dict[str, Any]] = field(default_factory=list)
    first_step: int | None = None
    # The last step that finished, selected or not.
    last_step: int | None = None
    # For each include or exclude pattern, whether it matched a name on this rank.
    patterns: dict[str, bool] = field(default_factory=dict)
    # Further names of tied weights, each with the name that its rows carry.
    aliases: dict[str, str] = field(default_factory=dict)
    # For msprobe's files: each parameter in the model's order, with its name in the job's wrappers.
    wrapped_names: dict[str, str] = field(default_factory=dict)
    # What the reference probe could not check, each with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    # Where the rows named `loss` come from: "log" for the job's own calls, the name of a trainer,
    # or "backward". It is empty if there are none.
    loss_source: str = ""
    # The renames of what this rank saved, oldest first.
    moves: list[Move] = field(default_factory=list)
    # The paths of asynchronous saves that are still being written, or that failed.
    unfinished_saves: list[str] = field(default_factory=list)
    # True if the job only ran inference, so that each step is one forward pass.
    inference: bool = False
    # The least pause after which the rank writes its stacks, or None if it writes none.
    stall_seconds: float | None = None
    # What the setup probe found out. Each has the keys `fact` and `step`.
    setup: list[dict[str, Any]] = field(default_factory=list)
    rows_written: int = 0
    rows_dropped: int = 0
    # The size of the shards that hold those rows.
    bytes_written: int = 0
    # The step from which `disk_budget` let tensors have rows only around an event, if any.
    thinned_from: int | None = None
    warnings: list[str] = field(default_factory=list)
    # The tracebacks of distprobe's own errors, which the warnings give in one line.
    tracebacks: list[str] = field(default_factory=list)
    # If the rank failed, the job's exception: its type and message, and its whole traceback.
    exception: str | None = None
    exception_traceback: str | None = None
    # True if native code aborted the process, and this was written as it did.
    aborted: bool = False


_Record = TypeVar("_Record", AttemptRecord, RankRecord)


def _read(kind: type[_Record], paths: list[Path]) -> list[_Record]:
    """Records from the readable `paths`. A rank whose record is damaged shows as having none."""
    records = []
    for path in sorted(paths):
        with suppress(InputError, ValueError):
            records.append(typed(kind, read_json(path), path.name))
    return records


def read_attempts(folder: RunFolder) -> list[AttemptRecord]:
    """The run's attempts, oldest first."""
    return _read(AttemptRecord, list(folder.attempts.glob("*/attempt.json")))


def read_ranks(folder: RunFolder, attempt: int) -> list[RankRecord]:
    """The records of the ranks that attached in `attempt`, by rank."""
    return _read(RankRecord, list(folder.attempt(attempt).glob("rank-*.json")))


def read_rank(folder: RunFolder, attempt: int, rank: int) -> RankRecord | None:
    """One rank's record, or None if it has none."""
    path = rank_path(folder, attempt, rank)
    return next(iter(_read(RankRecord, [path] if path.exists() else [])), None)


def write_attempt(folder: RunFolder, record: AttemptRecord) -> AttemptRecord | None:
    """Record an attempt, unless another rank already has. Returns the record that is on disk."""
    path = folder.attempt(record.attempt) / "attempt.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        write_json(path, asdict(record), overwrite=False)
    return next(iter(_read(AttemptRecord, [path])), None)


def rank_path(folder: RunFolder, attempt: int, rank: int) -> Path:
    """Where one rank's record is."""
    return folder.attempt(attempt) / f"rank-{rank:05d}.json"


def write_rank(folder: RunFolder, record: RankRecord) -> None:
    """Replace one rank's record."""
    write_json(rank_path(folder, record.attempt, record.rank), asdict(record))
