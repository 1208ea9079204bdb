"""Follows a rank's saves as they are renamed, and as asynchronous ones finish."""

import os
import time
from pathlib import Path

from distprobe.format.attempts import Move
from distprobe.probe.output.rank import RankOutput

MAX_FOLLOWED = 1000
MAX_MOVES = 10_000


class Places:
    """Keeps `moves` and `unfinished_saves` in the rank's record.

    The lists are replaced whole, since the writer's thread may be reading them.
    """

    def __init__(self, output: RankOutput) -> None:
        self._output, self._record = output, output.record
        # The real paths at which the latest saves lie now, oldest first.
        self._paths: dict[str, None] = {}
        # The labels that were saved to in the step of the latest save, and those since renamed.
        self._step: int | None = None
        self._renamed: dict[str, int] = {}

    def label(self, path: Path, step: int) -> str:
        """The slot for the rows of a save to `path`."""
        label = self._output.folder.label(path)
        self._paths = dict.fromkeys([*self._paths, str(path.resolve())][-MAX_FOLLOWED:])
        if step != self._step:
            self._step, self._renamed = step, {}
        if label not in self._renamed:
            return label
        # One temporary name serves two files in one step, and their rows must stay apart.
        return f"{label}#{self._renamed[label] + 1}"

    def recorded(self, label: str, path: Path) -> None:
        if label != (plain := self._output.folder.label(path)):
            self._add(label, plain)

    def moved(self, source: Path, target: Path) -> None:
        # A link is renamed itself, and not the file that it points to.
        old, new = (str(path.parent.resolve() / path.name) for path in (source, target))
        paths = list(self._paths)
        moved = [path for path in paths if (path + os.sep).startswith(old + os.sep)]
        if old == new or not (moved or new in self._paths):
            return
        self._paths = dict.fromkeys(new + p[len(old) :] if p in moved else p for p in paths)
        label = self._output.folder.label
        for path in moved:
            self._renamed[label(Path(path))] = self._renamed.get(label(Path(path)), 0) + 1
        self._add(label(Path(old)), label(Path(new)))
        # The size of these decides whether the job's closing merge reads them.
        self._output.writer.checkpoints.update(label(Path(new + p[len(old) :])) for p in moved)
        self._output.writer.flush_soon()

    def _add(self, source: str, target: str) -> None:
        self._record.moves = [*self._record.moves, Move(time.time(), source, target)][-MAX_MOVES:]

    def began(self, path: Path) -> None:
        label = self._output.folder.label(path)
        self._record.unfinished_saves = [*self._record.unfinished_saves, label]

    def finished(self, path: Path) -> None:
        label = self._output.folder.label(path)
        self._record.unfinished_saves = [x for x in self._record.unfinished_saves if x != label]
        self._output.writer.flush_soon()
