"""Saves the rows when SIGTERM, which skips `atexit`, is about to end the process.

A Python signal handler would not run while the main thread is blocked in a collective, and the
job would see it. faulthandler's is written in C: it writes to a pipe, which wakes a thread here.
"""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable

_callbacks: list[Callable[[], None]] = []
_pipe: tuple[int, int] | None = None


def _watch(read_end: int) -> None:
    os.read(read_end, 1)
    try:
        for callback in list(_callbacks):
            callback()
    finally:
        faulthandler.unregister(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)


def _forget() -> None:
    """Give SIGTERM back: to the default, or to a handler that the job has installed since."""
    if not _callbacks:
        return
    _callbacks.clear()
    handler = signal.getsignal(signal.SIGTERM)
    if handler == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)
    elif handler is not None and threading.current_thread() is threading.main_thread():
        faulthandler.unregister(signal.SIGTERM)
        signal.signal(signal.SIGTERM, handler)


def _after_fork() -> None:
    global _pipe
    _forget()
    _pipe = None


def before_termination(callback: Callable[[], None]) -> Callable[[], None]:
    """Call back on SIGTERM, unless the job handles it. Returns the function that undoes this."""
    global _pipe
    if not hasattr(faulthandler, "register") or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        return lambda: None
    if _pipe is None:
        _pipe = os.pipe()
        os.set_blocking(_pipe[1], False)
        threading.Thread(target=_watch, args=_pipe[:1], name="distprobe-term", daemon=True).start()
    faulthandler.register(signal.SIGTERM, _pipe[1], all_threads=False)
    _callbacks.append(callback)

    def undo() -> None:
        if _callbacks == [callback]:
            _forget()
        elif callback in _callbacks:
            _callbacks.remove(callback)

    return undo


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
