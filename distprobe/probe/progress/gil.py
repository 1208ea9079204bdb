"""Writes the stacks when native code holds the GIL, so that no Python thread can.

A POSIX timer signals the watchdog's thread unless that keeps putting it off, and faulthandler's
handler, which is written in C, writes the stacks. `faulthandler.dump_traceback_later` would do the
same, but there is only one of it, the job may be using it, and it hangs a forked child's exit.
"""

import ctypes
import faulthandler
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

_SIGEV_THREAD_ID = 4
_CLOCK_MONOTONIC = 1
# The signals of this process's open alarms.
_taken: set[int] = set()


class _SignalEvent(ctypes.Structure):
    """Linux's `struct sigevent`."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("thread", ctypes.c_int),
        ("padding", ctypes.c_int * 12),
    )


class GilAlarm:
    """For Linux. Only the thread that makes it may use it, and only that thread is signalled."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # The calls return at once, so they keep the GIL rather than wait to get it back.
        self._library = ctypes.PyDLL("librt.so.1", use_errno=True)
        numbers = range(signal.SIGRTMAX - 4, signal.SIGRTMIN, -1)
        free = (n for n in numbers if signal.getsignal(n) == signal.SIG_DFL and n not in _taken)
        self._signal, self._timer = next(free), ctypes.c_void_p()
        path.parent.mkdir(exist_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        event = _SignalEvent(None, self._signal, _SIGEV_THREAD_ID, threading.get_native_id())
        arguments = _CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._timer)
        if self._library.timer_create(*arguments):
            os.close(self._file)
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        _taken.add(self._signal)
        # Python drops faulthandler's handlers as it exits, and a late signal must not kill it.
        self._library.signal(self._signal, ctypes.c_void_p(signal.SIG_IGN))
        faulthandler.register(self._signal, self._file, all_threads=True)
        self._armed = False

    def put_off(self, seconds: float) -> None:
        """Ring after `seconds` unless this is called again. 0 turns the alarm off."""
        # Two `struct timespec`: the interval, and the time that is left.
        times, before = (ctypes.c_long * 4)(), (ctypes.c_long * 4)()
        times[2], times[3] = int(seconds), int(seconds % 1 * 1e9)
        self._library.timer_settime(self._timer, 0, times, before)
        if self._armed and not any(before):
            # It has rung, and the GIL is free again.
            os.ftruncate(self._file, 0)
        self._armed = seconds > 0

    def close(self) -> None:
        self._library.timer_delete(self._timer)
        faulthandler.unregister(self._signal)
        _taken.discard(self._signal)
        os.close(self._file)
        with suppress(OSError):
            self._path.unlink()
