"""A run's saves: where each lies after its renames, and which were overwritten."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath

import pyarrow as pa
import pyarrow.compute as pc

from distprobe.format.attempts import Move, RankRecord


@dataclass(eq=False)
class Save:
    # The path that it was written to, which is the slot of its `saved_param` rows.
    saved_as: str
    attempt: int
    step: int
    time: float
    # Its rows of analysis/saved.sql.
    held: pa.Table
    # Where it lies now, or where it lay when it was overwritten.
    path: str
    overwritten: bool = False

    @property
    def key(self) -> tuple[str, int, int]:
        return self.saved_as, self.attempt, self.step

    @property
    def reported(self) -> bool:
        """Whether the job or its trainer said that the save holds the live weights."""
        return bool(self.held["saved_copy"].null_count)

    @property
    def files(self) -> list[str] | None:
        """For a folder that may hold other things too, the paths in it that the save wrote."""
        lists = [files for files in self.held["saved_files"].to_pylist() if files is not None]
        return [file for files in lists for file in files] if lists and not self.reported else None


def _saves(saved: pa.Table) -> list[Save]:
    places = defaultdict(list)
    columns = (saved[name].to_pylist() for name in ("checkpoint", "attempt", "step"))
    for number, key in enumerate(zip(*columns, strict=True)):
        places[key].append(number)
    saves = []
    for (label, attempt, step), numbers in places.items():
        held = saved.take(numbers)
        # The earliest rank's, since another may rename the files before the last has recorded.
        time = pc.min(held["time"].cast(pa.int64())).as_py() / 1e6
        saves.append(Save(label, attempt, step, time, held, path=label))
    return saves


def _without_repeats(saves: list[Save]) -> list[Save]:
    """Leave out each noticed save inside a folder that the job reported in the same step."""
    reported = {save.key for save in saves if save.reported}
    return [
        save
        for save in saves
        if save.reported
        or not any(
            (str(folder), save.attempt, save.step) in reported
            for folder in PurePath(save.saved_as).parents
        )
    ]


def find_saves(saved: pa.Table, ranks: Sequence[RankRecord]) -> list[Save]:
    """Replay the saves and the renames in the order of their times."""
    saves = _without_repeats(_saves(saved))
    events: list[tuple[int, float, Save | Move]] = [(s.attempt, s.time, s) for s in saves]
    events += [(rank.attempt, move.time, move) for rank in ranks for move in rank.moves]
    standing: dict[str, Save] = {}

    def put(save: Save, path: str) -> None:
        if path in standing:
            standing[path].overwritten = True
        standing[path], save.path = save, path

    # By time within an attempt: a job that rolls back saves a lower step later.
    for *_, event in sorted(events, key=lambda event: event[:2]):
        if isinstance(event, Save):
            put(event, event.path)
            continue
        moved = [path for path in standing if f"{path}/".startswith(f"{event.source}/")]
        for path in [path for path in standing if f"{path}/".startswith(f"{event.target}/")]:
            standing.pop(path).overwritten = True
        for path in moved:
            put(standing.pop(path), event.target + path[len(event.source) :])
    return saves
