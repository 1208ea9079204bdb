"""Saves the rows when native code aborts the process, as NCCL's watchdog does after a CUDA error.

The process dies as soon as a handler of SIGABRT returns, so the handler has to wait while a thread
here writes. It is native code that counts its own naps, since one in Python would wait for the GIL
without limit, and so could keep alive a job that NCCL is trying to end.

NCCL's watchdog may have cut a collective short just before, which leaves the job's tensors wrong.
So the handler first stops the main thread, which could otherwise go on to save them.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from functools import cache

from distprobe.probe.native import compile_function

# The longest that an abort is put off.
PATIENCE = 10.0
_NAP = 0.01
# From Linux's signal.h. SI_TKILL marks a signal that a thread raised, as `abort` does.
_SA_SIGINFO, _SI_TKILL = 4, -6


class _Action(ctypes.Structure):
    """`struct sigaction`."""

    _fields_ = (
        ("handler", ctypes.c_void_p),
        ("mask", ctypes.c_byte * 128),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


_HANDLER = """
declare i32 @getpid()
declare i64 @write(i32, i8*, i64)
declare i32 @usleep(i32)
declare i32 @sigaction(i32, i64, i64)
declare i32 @raise(i32)

define void @handler(i32 %signal, i32* %info, i8* %context) {{
start:
  %armed_at = inttoptr i64 {armed} to i32*
  %armed = load atomic i32, i32* %armed_at seq_cst, align 4
  %pid = call i32 @getpid()
  %is_armed = icmp eq i32 %armed, %pid
  %code_at = getelementptr i32, i32* %info, i32 2
  %code = load i32, i32* %code_at
  %is_own = icmp eq i32 %code, {tkill}
  %saves = and i1 %is_armed, %is_own
  br i1 %saves, label %stop, label %die
stop:
  %add_pending_call = inttoptr i64 {Py_AddPendingCall} to i32 (i64, i64)*
  call i32 %add_pending_call(i64 {stand_still}, i64 0)
  call i64 @write(i32 {wake}, i8* %context, i64 1)
  %check = inttoptr i64 {PyGILState_Check} to i32 ()*
  %gil = call i32 %check()
  %has_gil = icmp ne i32 %gil, 0
  br i1 %has_gil, label %once, label %wait
once:
  ; With subinterpreters the check is always true, and giving up a GIL that is not held aborts.
  %released_at = inttoptr i64 {released} to i32*
  %released = atomicrmw xchg i32* %released_at, i32 1 seq_cst
  %is_first = icmp eq i32 %released, 0
  br i1 %is_first, label %release, label %wait
release:
  %save_thread = inttoptr i64 {PyEval_SaveThread} to i8* ()*
  call i8* %save_thread()
  br label %wait
wait:
  %naps = phi i32 [0, %stop], [0, %once], [0, %release], [%more, %wait]
  call i32 @usleep(i32 {microseconds})
  %more = add i32 %naps, 1
  %still = load atomic i32, i32* %armed_at seq_cst, align 4
  %is_saving = icmp ne i32 %still, 0
  %has_time = icmp ult i32 %more, {naps}
  %waits = and i1 %is_saving, %has_time
  br i1 %waits, label %wait, label %die
die:
  call i32 @sigaction(i32 %signal, i64 {before}, i64 0)
  call i32 @raise(i32 %signal)
  ret void
}}
"""


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
def _stand_still(_: int) -> int:
    """Python calls this on the main thread, before that thread's next instruction."""
    time.sleep(2 * PATIENCE)
    return 0


class _Handler:
    """One process's handler. Native code points into it, so it is never freed."""

    def __init__(self) -> None:
        self.callbacks: list[Callable[[], None]] = []
        self._libc, self._before, self._installed = ctypes.PyDLL(None), _Action(), False
        # The process's id for as long as there is something to save, and otherwise 0.
        self._armed, self._released = ctypes.c_int32(0), ctypes.c_int32(0)
        self._woken, wake = os.pipe()
        python = ("Py_AddPendingCall", "PyGILState_Check", "PyEval_SaveThread")
        functions = {"stand_still": _stand_still} | {n: ctypes.pythonapi[n] for n in python}
        cells = {"armed": self._armed, "released": self._released, "before": self._before}
        assembly = _HANDLER.format(
            **{name: ctypes.cast(each, ctypes.c_void_p).value for name, each in functions.items()},
            **{name: ctypes.addressof(cell) for name, cell in cells.items()},
            wake=wake,
            tkill=_SI_TKILL,
            microseconds=round(_NAP * 1e6),
            naps=round(PATIENCE / _NAP),
        )
        self._address = compile_function(assembly, "handler")
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        threading.Thread(target=self._save, name="distprobe-abort", daemon=True).start()

    def _save(self) -> None:
        os.read(self._woken, 1)
        try:
            for callback in list(self.callbacks):
                callback()
        finally:
            self._armed.value = 0

    def add(self, callback: Callable[[], None]) -> None:
        self.callbacks.append(callback)
        self._armed.value = os.getpid()
        if not self._installed:
            action = _Action(handler=self._address, flags=_SA_SIGINFO)
            self._libc.sigaction(signal.SIGABRT, ctypes.byref(action), ctypes.byref(self._before))
            self._installed = True

    def remove(self, callback: Callable[[], None]) -> None:
        if callback in self.callbacks:
            self.callbacks.remove(callback)
        if not self.callbacks:
            self._armed.value = 0
            self._libc.sigaction(signal.SIGABRT, None, ctypes.byref(current := _Action()))
            # A handler that came after ours, such as faulthandler's, hands the signal on to it.
            if current.handler == self._address:
                self._libc.sigaction(signal.SIGABRT, ctypes.byref(self._before), None)
                self._installed = False


@cache
def _handler(pid: int) -> _Handler:
    """A forked child has none of its parent's threads, so each process has its own."""
    return _Handler()


def before_abort(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` before an abort that the job does not handle. Returns the undo function."""
    # No other thread can be made to stand still.
    trains_on_main = threading.current_thread() is threading.main_thread()
    is_fatal = signal.getsignal(signal.SIGABRT) in (signal.SIG_DFL, None)
    if not (sys.platform == "linux" and trains_on_main and is_fatal):
        return lambda: None
    (handler := _handler(os.getpid())).add(callback)
    return lambda: handler.remove(callback)
