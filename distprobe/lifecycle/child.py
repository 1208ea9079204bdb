"""Runs a command so that it gets the signals, and gives the exit status, that it would alone."""

import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU")
FORWARDED = [signal.Signals[f"SIG{name}"] for name in _NAMES]

# Ctrl-C, `kill -- -PGID` and Slurm signal the whole process group, so the command has the signal
# already, and a second one would cut its clean-up short. This program sits in the group with the
# signals blocked, and says whether it got each one too. If its input ends without "done", its
# parent was killed with SIGKILL, and it passes that on.
_WITNESS = """
import os, signal, sys
command = int(sys.stdin.readline() or sys.exit())
for line in sys.stdin:
    if line == "done\\n":
        sys.exit()
    print(int(bool(signal.sigtimedwait([int(line)], 0.1))), flush=True)
os.kill(command, signal.SIGKILL)
"""


@contextmanager
def _blocked() -> Iterator[None]:
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


class _Witness:
    def __init__(self) -> None:
        with _blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", _WITNESS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                bufsize=0,
            )

    def tell(self, line: object) -> None:
        assert self._process.stdin
        with suppress(OSError):
            self._process.stdin.write(f"{line}\n".encode())

    def got(self, number: int) -> bool:
        assert self._process.stdout
        self.tell(number)
        return self._process.stdout.readline() == b"1\n"

    def close(self) -> None:
        self.tell("done")
        self._process.communicate()


def run_child(command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, bool]:
    """Run `command` to its end, passing on each signal that is sent to this process alone.

    Returns its status, which is negative for a signal, and whether it was asked to stop meanwhile.
    """
    child: subprocess.Popen[bytes] | None = None
    received: list[int] = []

    def forward(number: int, _: Any) -> None:
        received.append(number)
        with _blocked(), suppress(OSError):
            if child and not (witness.got(number) and os.getpgid(child.pid) == os.getpgrp()):
                child.send_signal(number)

    witness = _Witness()
    # Under nohup a signal is ignored, and the command inherits that.
    heeded = [number for number in FORWARDED if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, forward) for number in heeded}
    try:
        # Launchers such as mpirun hand their children open files.
        started = subprocess.Popen(command, env=environment, close_fds=False)
        witness.tell(started.pid)
        child, early = started, list(received)
        for number in early:
            child.send_signal(number)
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        witness.close()
    return status, bool({signal.SIGINT, signal.SIGTERM} & set(received))


def exit_like(status: int) -> int:
    """The exit status for this process. If a signal ended the child, it ends this process too."""
    if status < 0:
        sys.stdout.flush()
        # The child's core dump must not be overwritten by ours.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status if status >= 0 else 128 - status
