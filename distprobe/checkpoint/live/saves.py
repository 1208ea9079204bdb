"""A run's saves: where each lies after its renames, and which were overwritten."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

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
    # For a reported save, the `saved_as` of the noticed ones that wrote its files.
    covers: list[str] = field(default_factory=list)

    @property
    def key(self) -> tuple[str, int, int]:
        return self.saved_as, self.attempt, self.step

    @cached_property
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


def _lies_in(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def find_saves(saved: pa.Table, ranks: Sequence[RankRecord]) -> list[Save]:
    """Replay the saves and the renames in the order of their times.

    A noticed save is left out if it lands at or in a path that the job reports in the same step.
    """
    saves = _saves(saved)
    events: list[tuple[int, float, Save | Move]] = [(s.attempt, s.time, s) for s in saves]
    events += [(rank.attempt, move.time, move) for rank in ranks for move in rank.moves]
    standing: dict[str, Save] = {}
    covered: set[Save] = set()
    by_step = defaultdict(list)
    for save in saves:
        by_step[save.attempt, save.step].append(save)

    def put(save: Save, path: str) -> None:
        save.path = path
        present = [s for s in by_step[save.attempt, save.step] if standing.get(s.path) is s]
        for other in present:
            reported, noticed = (save, other) if save.reported else (other, save)
            if reported.reported and not noticed.reported and noticed not in covered:
                if _lies_in(noticed.path, reported.path):
                    reported.covers.append(noticed.saved_as)
                    covered.add(noticed)
                    if noticed is not save:
                        del standing[noticed.path]
        if save not in covered:
            if path in standing:
                standing[path].overwritten = True
            standing[path] = save

    # By time within an attempt: a job that rolls back saves a lower step later.
    for *_, event in sorted(events, key=lambda event: event[:2]):
        if isinstance(event, Save):
            put(event, event.path)
            continue
        moved = [standing.pop(path) for path in list(standing) if _lies_in(path, event.source)]
        steps = {(save.attempt, save.step) for save in moved}
        for path, save in list(standing.items()):
            # One rank may report the final path before another has renamed the files to it.
            awaited = save.reported and (save.attempt, save.step) in steps
            if _lies_in(path, event.target) and not awaited:
                standing.pop(path).overwritten = True
        for save in moved:
            put(save, event.target + save.path[len(event.source) :])
    return [save for save in saves if save not in covered]
