"""`watch --exec`: runs the user's command for each new finding, without holding up the watch."""

import json
import os
import signal
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from subprocess import PIPE, STDOUT, Popen, TimeoutExpired
from typing import Any

from distprobe.cli.output import jsonable

TIMEOUT = 60.0


class Notifier:
    """Runs `command` in a shell, for one finding at a time and in their order."""

    def __init__(self, command: str) -> None:
        self._command = command
        self._worker = ThreadPoolExecutor(1)
        self._news: deque[str] = deque()

    def send(self, finding: dict[str, Any]) -> None:
        self._worker.submit(self._run, finding)

    def _run(self, finding: dict[str, Any]) -> None:
        line = json.dumps(jsonable(finding), allow_nan=False) + "\n"
        about = f"--exec, for {finding['rule']},"
        try:
            # The finding goes only to its input, so no tensor's name can become shell code.
            with Popen(
                self._command,
                shell=True,
                start_new_session=True,
                stdin=PIPE,
                stdout=PIPE,
                stderr=STDOUT,
            ) as child:
                try:
                    printed = child.communicate(line.encode(), TIMEOUT)[0]
                except TimeoutExpired:
                    os.killpg(child.pid, signal.SIGKILL)
                    self._news.append(f"{about} was ended after {TIMEOUT:g} s")
                    return
        except OSError as error:
            self._news.append(f"{about} could not be run: {error}")
            return
        if text := printed.decode(errors="replace").strip():
            self._news.append(f"{about} printed: {text[-2000:]}")
        if child.returncode:
            self._news.append(f"{about} failed with exit status {child.returncode}")

    def take_news(self) -> list[str]:
        """What the commands have printed, and how they have failed, since the last call."""
        return [self._news.popleft() for _ in range(len(self._news))]

    def close(self, *, wait: bool) -> None:
        self._worker.shutdown(wait=wait, cancel_futures=not wait)
