"""The thread that notices a stall, and writes the rank's dumps."""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from distprobe.format.stalls.dumps import GIL_SECONDS, Dump, dumps_path, gil_path, write_dumps
from distprobe.format.stalls.frames import own_line
from distprobe.probe import torch_private
from distprobe.probe.graph_capture import CAPTURE
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.termination import before_termination
from distprobe.probe.progress import stacks
from distprobe.probe.progress.gil import GilAlarm, count_down
from distprobe.probe.progress.position import Position
from distprobe.probe.progress.snapshot import Snapshots, usual_step

# A stall lasts this many usual steps, if that is longer than `stall_seconds`.
STALL_STEPS = 5
# NCCL aborts the process at a collective's timeout, so the dump comes after this share of it.
TIMEOUT_SHARE = 0.8
DUMPS_KEPT = 4
_TICK = 1.0
# A shorter pause costs no look at the stack.
_SUSPECT_SECONDS = 2.0
# A thread that is found at so many different places is busy, and not blocked or polling.
_MOVING_PLACES = 4
# How long the end of the job waits for its last dump.
_LAST_PATIENCE = 8.0


class Watchdog:
    """It also samples the line that the job is at, for the timing probe."""

    def __init__(
        self, output: RankOutput, position: Position, snapshots: Snapshots, seconds: float
    ) -> None:
        self._position, self._snapshots, self._seconds = position, snapshots, seconds
        self._errors, self._writer = output.errors, output.writer
        place = output.folder, output.record.attempt, output.record.rank
        self._path, self._gil_path = dumps_path(*place), gil_path(*place)
        output.record.stall_seconds = seconds
        # If set, it is told the phase and the user's line at each tick.
        self.sampled: Callable[[str, str], None] | None = None
        self._tick = min(_TICK, seconds / 16)
        self._alarm: GilAlarm | None = None
        self._count_down = output.errors.guarded("watch for a held GIL", count_down)()
        self._dumps: list[Dump] = []
        # The value of `position.moved` that the places are about, and that of the last dump.
        self._moved, self._dumped = position.moved, float("nan")
        self._places: deque[list[str]] = deque(maxlen=int(min(seconds, 60) / 2 / self._tick))
        self._last: Callable[[], Dump] | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="distprobe-watchdog", daemon=True)
        self._thread.start()
        self._forget_signal = before_termination(self._terminated)

    def _terminated(self) -> None:
        self._stop(lambda: self._snapshots.take("terminated", moving=self._is_moving()))

    def close(self, error: BaseException | None) -> None:
        """Stop, with a dump of where `error` was raised if there is one."""
        self._forget_signal()
        self._stop(None if error is None else partial(self._snapshots.take, "failed", error))

    def _stop(self, last: Callable[[], Dump] | None) -> None:
        # The thread does the writing, so that a disk that does not answer holds nobody up.
        self._last = last
        self._stopping.set()
        self._thread.join(_LAST_PATIENCE)

    def _run(self) -> None:
        # A probe that is open for less than a tick touches no file.
        if not self._stopping.wait(self._tick) and self._count_down and sys.platform == "linux":
            self._attempt("watch for a held GIL", self._make_alarm)
        while not self._stopping.is_set():
            self._attempt("watch for a stall", self._look)
            self._stopping.wait(self._tick)
        if self._alarm is not None:
            self._attempt("watch for a held GIL", self._alarm.close)
            self._alarm = None
        self._attempt("write the stacks", self._finish)

    def _attempt(self, doing: str, action: Callable[[], None]) -> None:
        try:
            action()
        except FileNotFoundError:
            # The run's folder has gone, and the writer reports that.
            return
        except Exception as error:
            self._errors.report_later(doing, error)

    def _make_alarm(self) -> None:
        self._alarm = GilAlarm(self._gil_path, self._count_down, self._tick)

    def _set_alarm(self, on: bool) -> None:
        if self._alarm is not None:
            self._alarm.put_off(min(GIL_SECONDS, self._seconds) + 2 * self._tick if on else 0)

    def _look(self) -> None:
        self._set_alarm(True)
        position = self._position
        self._note_progress()
        idle = time.monotonic() - self._moved
        # Holding a frame can move the freeing of its tensors to this thread.
        if CAPTURE.graphs and idle < self._seconds:
            return
        suspect = idle >= min(_SUSPECT_SECONDS, self._seconds / 2)
        if not ((sampled := self.sampled) or suspect):
            return
        phase, stack = position.phase, stacks.texts(stacks.frames_of_thread(position.thread))
        if sampled is not None:
            sampled(phase, own_line(stack))
        self._places.append(stack)
        if self._dumped != self._moved:
            due = suspect and idle >= self._limit()
        else:
            # A rank may have become stuck, or busy, or stuck elsewhere, since its dump.
            last, moving = self._dumps[-1], self._is_moving()
            outdated = moving != last.moving or not (moving or last.stack in self._places)
            if due := outdated and idle >= last.idle_seconds + self._seconds:
                self._dumps.pop()
        if due:
            self._set_alarm(False)
            # If the dump fails, it is not tried again in this stall.
            self._dumped = self._moved
            self._dumps.append(Dump("stall", time.time(), stack, idle))
            self._dumps[-1] = self._snapshots.take("stall", moving=self._is_moving())
            self._write()
            self._writer.flush_soon()

    def _limit(self) -> float:
        limit = max(self._seconds, STALL_STEPS * (usual_step(self._position) or 0))
        return min([limit, *(TIMEOUT_SHARE * each for each in torch_private.group_timeouts())])

    def _is_moving(self) -> bool:
        return len(set(map(tuple, self._places))) >= _MOVING_PLACES

    def _note_progress(self) -> None:
        if (moved := self._position.moved) != self._moved:
            stalled, self._moved = self._dumped == self._moved, moved
            self._places.clear()
            if stalled:
                self._dumps[-1] = replace(self._dumps[-1], ended=True)
                self._write()

    def _finish(self) -> None:
        self._note_progress()
        last, self._last = self._last, None
        if last is not None:
            self._dumps.append(last())
            self._write()
        elif self._dumped == self._moved:
            self._dumps[-1] = replace(self._dumps[-1], ended=True)
            self._write()

    def _write(self) -> None:
        # The alarm is for a held GIL, and not for a slow disk.
        self._set_alarm(False)
        del self._dumps[:-DUMPS_KEPT]
        write_dumps(self._path, self._dumps)
        self._set_alarm(True)
