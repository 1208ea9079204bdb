"""Calls back when the process ends normally, with the exception that ended it if there is one."""

import atexit
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from distprobe.probe.patching import patch


def _ended_the_process(error: SystemExit) -> bool:
    """Whether the traceback reaches the outermost frame, so that no function caught `error`."""
    frame = error.__traceback__.tb_frame if error.__traceback__ else None
    if frame is None:
        return False
    return frame.f_back is None or frame.f_globals.get("__name__") == "multiprocessing.process"


def at_exit(callback: Callable[[BaseException | None], None]) -> Callable[[], None]:
    """Call `callback` once, as this process exits. Returns the function that undoes this."""
    pid, undo = os.getpid(), ExitStack()
    exits: list[SystemExit] = []

    def note_exit(original: Callable[..., Any], *args: Any) -> None:
        # Hydra and mp.spawn catch a job's exception and call sys.exit(1), which atexit cannot see.
        try:
            original(*args)
        except SystemExit as error:
            exits[:] = [error] if error.code else []
            raise

    def call() -> None:
        if os.getpid() != pid:
            return
        undo.close()
        # multiprocessing runs its finalizers while the child's exception is still being raised.
        error = sys.exc_info()[1]
        if error is None and not hasattr(sys, "ps1"):
            error = getattr(sys, "last_value", None)
        error = error or next(filter(_ended_the_process, exits), None)
        callback(None if isinstance(error, SystemExit) and not error.code else error)

    undo.callback(patch(sys, "exit", note_exit))
    atexit.register(call)
    undo.callback(atexit.unregister, call)
    if multiprocessing.parent_process() is not None:
        # A forked child of multiprocessing ends with os._exit, which skips atexit.
        undo.callback(multiprocessing.util.Finalize(None, call, exitpriority=0).cancel)
    return undo.close
