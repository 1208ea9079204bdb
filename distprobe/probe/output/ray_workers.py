"""Saves a Ray worker's rows whenever it may be done, since Ray ends workers with no exit handlers.

A worker may be done when a task returns, or, under Ray Train, when its loop raises or it
leaves its process group.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from distprobe.probe.errors import ErrorReporter
from distprobe.probe.output.writer import Writer
from distprobe.probe.patching import patch_on_import

# An actor may be called for every step, so after the first few there is one save for each interval.
FREE_SAVES, SAVE_INTERVAL = 20, 5.0
_RESULT = "ray._private.serialization:SerializationContext.serialize"
_DESTROY = "torch.distributed:destroy_process_group"
_CAUGHT = (
    "ray.train.v2._internal.execution.worker_group.thread_runner"
    ":construct_user_exception_with_traceback"
)


def save_between_tasks(writer: Writer, errors: ErrorReporter) -> Callable[[], None]:
    """In a Ray worker, start doing that. Returns the function that undoes this."""
    undo = ExitStack()
    if "RAY_RAYLET_PID" not in os.environ:
        return undo.close
    pid, thread, started, n_saves = os.getpid(), threading.get_ident(), time.monotonic(), 0

    def result(
        original: Callable[..., Any], context: Any, value: Any, *args: Any, **keys: Any
    ) -> Any:
        nonlocal n_saves
        # Ray Train answers its controller on one thread while another trains.
        if (os.getpid(), threading.get_ident()) == (pid, thread) and not writer.paused:
            if n_saves < FREE_SAVES + (time.monotonic() - started) / SAVE_INTERVAL:
                n_saves += 1
                # A task that raised has a RayTaskError for its result, which holds the exception.
                failed = isinstance(value, BaseException)
                writer.pause(getattr(value, "cause", value) if failed else None)
        return original(context, value, *args, **keys)

    def destroy(original: Callable[..., Any], *args: Any, **keys: Any) -> Any:
        if os.getpid() == pid and not writer.paused:
            writer.pause(None)
        return original(*args, **keys)

    def caught(original: Callable[..., Any], error: BaseException, *args: Any, **keys: Any) -> Any:
        if os.getpid() == pid:
            writer.pause(error)
        return original(error, *args, **keys)

    def missing(target: str) -> None:
        errors.warn(target, f"{target} does not exist, so a Ray worker's last rows may be lost")

    undo.callback(patch_on_import(_RESULT, result, missing))
    undo.callback(patch_on_import(_DESTROY, destroy, missing))
    undo.callback(patch_on_import(_CAUGHT, caught, missing))
    return undo.close
