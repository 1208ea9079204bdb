"""Writes the stacks when native code holds the GIL, so that no Python thread can.

A thread of native code counts down, unless the watchdog keeps putting it off, and then signals
itself. faulthandler's handler, which is written in C, writes the stacks.

That handler crashes the process if it walks the frames of a thread that is running. A timer would
ring just as a suspended job resumes, so the thread counts its own naps instead, and a suspension
of any length is one nap. For the same reason `faulthandler.dump_traceback_later` will not do.
"""

import ctypes
import faulthandler
import math
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from distprobe.probe.native import compile_function

# The naps that are left are positive. At 0 the alarm is off.
_RUNG, _CLOSED = -1, -2
_COUNT_DOWN = f"""
declare i32 @usleep(i32)
declare i32 @raise(i32)

define void @count_down(i64* %left, i32 %microseconds, i32 %signal) {{
start:
  br label %nap
nap:
  call i32 @usleep(i32 %microseconds)
  %naps = load atomic i64, i64* %left seq_cst, align 8
  switch i64 %naps, label %count [
    i64 0, label %nap  i64 {_RUNG}, label %nap  i64 {_CLOSED}, label %end  i64 1, label %last
  ]
count:
  %fewer = sub i64 %naps, 1
  cmpxchg i64* %left, i64 %naps, i64 %fewer seq_cst seq_cst
  br label %nap
last:
  %exchange = cmpxchg i64* %left, i64 1, i64 {_RUNG} seq_cst seq_cst
  %is_due = extractvalue {{i64, i1}} %exchange, 1
  br i1 %is_due, label %ring, label %nap
ring:
  call i32 @raise(i32 %signal)
  br label %nap
end:
  ret void
}}
"""
# The signals of this process's open alarms.
_taken: set[int] = set()


@cache
def count_down() -> Callable[..., None]:
    """The thread's function. Compile it on the job's thread, which cannot then fork meanwhile."""
    address = compile_function(_COUNT_DOWN, "count_down")
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint, ctypes.c_int)(address)


class GilAlarm:
    """For Linux. Only one thread may use it, and none of the job's is signalled."""

    def __init__(self, path: Path, count_down: Callable[..., None], nap: float) -> None:
        self._path, self._nap = path, nap
        numbers = range(signal.SIGRTMAX - 4, signal.SIGRTMIN, -1)
        free = (n for n in numbers if signal.getsignal(n) == signal.SIG_DFL and n not in _taken)
        self._signal, self._left = next(free), ctypes.c_int64(0)
        path.parent.mkdir(exist_ok=True)
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        _taken.add(self._signal)
        # Python drops faulthandler's handlers as it exits, and a late signal must not kill it.
        ctypes.PyDLL(None).signal(self._signal, ctypes.c_void_p(signal.SIG_IGN))
        faulthandler.register(self._signal, self._file, all_threads=True)
        arguments = ctypes.byref(self._left), int(nap * 1e6), self._signal
        threading.Thread(None, count_down, "distprobe-gil", arguments, daemon=True).start()

    def put_off(self, seconds: float) -> None:
        """Ring after `seconds` unless this is called again. 0 turns the alarm off."""
        if self._left.value == _RUNG:
            # The GIL is free again.
            os.ftruncate(self._file, 0)
        self._left.value = math.ceil(seconds / self._nap)

    def close(self) -> None:
        self._left.value = _CLOSED
        faulthandler.unregister(self._signal)
        _taken.discard(self._signal)
        os.close(self._file)
        with suppress(OSError):
            self._path.unlink()
