"""Saves the rows when SIGTERM, which skips `atexit`, is about to end the process.

A Python signal handler would not run while the main thread is blocked in a collective, and the
job would see it in `signal.getsignal`. faulthandler's handler is written in C: it writes to a
socket, which wakes a thread here. It is installed only while the job has no handler of its own.
"""

import _signal
import faulthandler
import os
import signal
import socket
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from distprobe.probe.patching import patch

# The layout of SCM_CREDENTIALS: the sender's pid, uid and gid.
_CREDENTIALS = struct.Struct("3i")

_callbacks: list[Callable[[], None]] = []
# The watcher's end, and the descriptor that the handler writes to.
_sockets: tuple[socket.socket, int] | None = None
_forking = threading.local()


def _watch(receiver: socket.socket) -> None:
    # The kernel names the sender of each message. A child that native code forked has our handler
    # and our socket, and a signal that was sent to it must not end this process.
    while True:
        _, ancillary, _, _ = receiver.recvmsg(4096, socket.CMSG_SPACE(_CREDENTIALS.size))
        sender = _CREDENTIALS.unpack(ancillary[0][2])[0]
        if sender == os.getpid():
            break
        # That child cannot die of SIGTERM, as it was meant to, while it has our handler.
        with suppress(OSError):
            if sender > 0:
                os.kill(sender, signal.SIGKILL)
    try:
        # Newest first, so that the stacks are read before the rows' slower write.
        for callback in _callbacks[::-1]:
            callback()
    finally:
        _callbacks.clear()
        faulthandler.unregister(signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)


def _arm() -> None:
    if _sockets and _callbacks and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.register(signal.SIGTERM, _sockets[1], all_threads=False)


def _disarm() -> None:
    if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        faulthandler.unregister(signal.SIGTERM)


def _set_handler(original: Callable[[int, Any], Any], number: int, handler: Any) -> Any:
    """`signal.signal`, which would otherwise drop our handler when the job restores the default."""
    if number != signal.SIGTERM:
        return original(number, handler)
    _disarm()
    try:
        return original(number, handler)
    finally:
        _arm()


def _before_fork() -> None:
    # A child starts with our handler. Its SIGTERM stays pending until it has the default again.
    _forking.blocked = bool(_callbacks) and signal.SIGTERM not in signal.pthread_sigmask(
        signal.SIG_BLOCK, [signal.SIGTERM]
    )


def _unblock() -> None:
    if _forking.blocked:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def _after_fork_in_child() -> None:
    global _sockets
    if _callbacks:
        _callbacks.clear()
        _disarm()
    if _sockets:
        _sockets[0].close()
        os.close(_sockets[1])
    _sockets = None
    _unblock()


def before_termination(callback: Callable[[], None]) -> Callable[[], None]:
    """Call `callback` before a SIGTERM that the job does not handle. Returns the undo function."""
    global _sockets
    if not hasattr(socket, "SO_PASSCRED"):
        return lambda: None
    if _sockets is None:
        receiver, sender = socket.socketpair()
        receiver.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        # The job may have called socket.setdefaulttimeout.
        receiver.setblocking(True)
        sender.setblocking(False)
        _sockets = (receiver, sender.detach())
        threading.Thread(target=_watch, args=[receiver], name="distprobe-term", daemon=True).start()
    _callbacks.append(callback)
    # `signal.signal` calls this, so code that has imported it by name is covered too.
    unpatch = patch(_signal, "signal", _set_handler)
    _arm()

    def undo() -> None:
        if callback in _callbacks:
            _callbacks.remove(callback)
            unpatch()
            if not _callbacks:
                _disarm()

    return undo


os.register_at_fork(
    before=_before_fork, after_in_parent=_unblock, after_in_child=_after_fork_in_child
)
