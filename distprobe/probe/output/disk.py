"""Keeps a rank's shards within `disk_budget`, and off the room that the job's checkpoints need."""

import os
import shutil
import time
from contextlib import suppress

from distprobe.format.attempts import RankRecord, read_rank
from distprobe.format.folder import RunFolder
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.announcing import is_first_to_say

# Capture thins at this share of the budget, which leaves the rest for the pulse and events.
THIN_AT = 0.8
# Nothing is written while less is free than this share of the disk, or than this many bytes.
RESERVE_SHARE, MOST_RESERVED = 0.05, 20 * 10**9
# The same for the number of files that the disk can still take.
MOST_FILES_RESERVED = 100_000
# A job's first seconds are not typical, so the rate is taken over a window that begins after them.
SETTLING, WINDOW = 20.0, 60.0
# A capture that would fill the disk within this many seconds is warned of.
HORIZON = 7 * 86400


def _size(amount: float) -> str:
    power = min((len(str(int(amount))) - 1) // 3, 4)
    return f"{amount / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


class DiskGuard:
    """Ranks cannot ask each other, so each takes the others to write as much as it does."""

    def __init__(
        self,
        folder: RunFolder,
        record: RankRecord,
        errors: ErrorReporter,
        budget: int | None,
        n_ranks: int,
    ) -> None:
        self._folder, self._record, self._errors = folder, record, errors
        self._budget, self._n_ranks = budget, n_ranks
        earlier = (read_rank(folder, attempt, record.rank) for attempt in range(record.attempt))
        self._earlier = sum(each.bytes_written for each in earlier if each) if budget else 0
        self._started = time.monotonic()
        # When the window of the rate began, and the bytes that had been written by then.
        self._window: tuple[float, int] | None = None
        self._said: set[str] = set()

    @property
    def _spent(self) -> int:
        return (self._earlier + self._record.bytes_written) * self._n_ranks

    def _room(self) -> tuple[float, float]:
        """The bytes that are free beyond the reserve, and the reserve."""
        with suppress(OSError):
            total, _, free = shutil.disk_usage(self._folder.root)
            # Some network file systems report no size.
            if total:
                reserve = min(total * RESERVE_SHARE, MOST_RESERVED)
                return free - reserve, reserve
        return float("inf"), 0

    def _lacking(self, size: int) -> str:
        """What the disk has too little of, if a file of this size would cut into the reserve."""
        room, reserve = self._room()
        if size > room:
            return f"{_size(reserve)} free"
        with suppress(OSError):
            files = os.statvfs(self._folder.root)
            # A file system with no limit on its files reports none.
            reserve = int(min(files.f_files * RESERVE_SHARE, MOST_FILES_RESERVED))
            if 0 <= files.f_favail < reserve:
                return f"{reserve:,} inodes free"
        return ""

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            first = is_first_to_say(self._folder, self._record, topic)
            (self._errors.warn if first else self._errors.note)(topic, message)

    def has_room(self, size: int) -> bool:
        if lacking := self._lacking(size):
            self._say(
                "disk-full",
                f"nothing is written while the disk of {self._folder.root} has less than "
                f"{lacking}, which is left to the job; free some, and capture goes on",
            )
        return not lacking

    def must_thin(self) -> bool:
        """Whether only the pulse and events may be written from now on. It says so."""
        if self._budget is None:
            return False
        room, reserve = self._room()
        if self._spent >= THIN_AT * self._budget:
            reason = f"the shards have taken {THIN_AT:.0%} of disk_budget, {_size(self._budget)}"
        elif room < reserve:
            reason = f"the disk of {self._folder.root} is nearly full"
        else:
            return False
        self._say(
            "disk-budget",
            f"capture thins, since {reason}: logged values, timing and the pulse go on, and "
            "tensors have rows only around a NaN, Inf or spike",
        )
        return True

    def wrote(self, size: int) -> None:
        """Count a shard, and warn if such shards will soon have filled the disk."""
        self._record.bytes_written += size
        now, written = time.monotonic(), self._record.bytes_written
        if self._window is None:
            self._window = (now, written) if now - self._started >= SETTLING else None
            return
        began, before = self._window
        if now - began < WINDOW:
            return
        self._window = now, written
        rate = (written - before) * self._n_ranks / (now - began)
        room = max(self._room()[0], 0)
        to_come = rate * HORIZON
        if self._budget is not None:
            to_come = min(to_come, self._budget - self._spent)
        if to_come > room:
            self._say(
                "disk-rate",
                f"capture writes {_size(rate * 86400)} a day, and at that rate fills the disk of "
                f"{self._folder.root} in {room / rate / 3600:.1f} hours; use the monitor preset, "
                f"select fewer steps, as in steps=0-:100, or set disk_budget below {_size(room)}",
            )
