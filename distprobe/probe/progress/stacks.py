"""Reads Python stacks: files, lines and functions, and never a variable's value."""

import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from itertools import chain, starmap, takewhile
from operator import attrgetter, methodcaller
from types import FrameType

from distprobe.format.stalls.frames import frame_text, without_ours
from distprobe.probe import torch_private
from distprobe.probe.output.recorder import without_collection

MAX_FRAMES = 200
MAX_THREADS = 16
# Frames with their lines, outermost first. They must not be kept, as they hold the job's variables.
Frames = list[tuple[FrameType, int]]


def _outwards(innermost: Iterable[FrameType | None]) -> Frames:
    """The stack of the one frame that `innermost` yields.

    If its thread ran on during the walk, Python 3.11 could read frames that have been freed. So the
    walk is one call into C, which keeps the GIL as long as the collector runs no finalizer.
    """
    frames: list[FrameType] = []
    callers = map(attrgetter("f_back"), frames)
    with without_collection():
        frames.extend(takewhile(bool, chain(innermost, callers)))  # type: ignore[arg-type]
    return [(frame, frame.f_lineno) for frame in reversed(frames)]


def frames_of_thread(thread: int) -> Frames:
    return _outwards(map(methodcaller("get", thread), starmap(sys._current_frames, [()])))


def frames_of_error(error: BaseException) -> Frames:
    frames = list(traceback.walk_tb(error.__traceback__))
    # A traceback begins at the frame that caught the error.
    return _outwards([frames[0][0].f_back]) + frames if frames else []


def texts(frames: Frames) -> list[str]:
    return without_ours(
        [frame_text(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]
    )[-MAX_FRAMES:]


def innermost_module(frames: Frames, names: Mapping[int, str]) -> str:
    """The name of the last module that is being called in `frames`, given names by `id`."""
    called: Iterable[int] = (id(torch_private.module_of_frame(f)) for f, _ in reversed(frames))
    return next((names[key] for key in called if key in names), "")


def other_threads(but: int) -> dict[str, list[str]]:
    """The stacks of the job's threads, autograd's included."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    # Python 3.11 can deadlock if the collector runs inside this call.
    with without_collection():
        running = list(sys._current_frames())
    found = [
        (names.get(ident, f"thread {ident}"), ident)
        for ident in running
        if ident != but and not names.get(ident, "").startswith("distprobe-")
    ]
    return {name: texts(frames_of_thread(ident)) for name, ident in found[:MAX_THREADS]}
