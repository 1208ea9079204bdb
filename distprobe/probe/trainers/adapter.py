"""The base of the adapters, which watch a trainer's functions and never change what they do."""

from collections.abc import Callable, Generator, Mapping
from contextlib import ExitStack
from typing import Any

from distprobe.probe.patching import Around, patch, patch_on_import
from distprobe.probe.step.events import TrainerEvents
from distprobe.probe.step.losses import Source

# A generator function with the watched function's arguments. It runs up to its `yield` before the
# call, and is sent the result after it. If the call raises, the generator is closed.
Watching = Generator[None, Any, None]
Watcher = Callable[..., Watching]
# `package.module:Class.method`, which is patched once the job imports it, or a class and a name.
Target = str | tuple[Any, str]


def _start(watcher: Watcher, args: Any, kwargs: Any) -> Watching:
    watching = watcher(*args, **kwargs)
    next(watching, None)
    return watching


def _finish(watching: Watching, result: Any) -> None:
    try:
        watching.send(result)
    except StopIteration:
        return


class Adapter:
    """Tells `events` what one trainer does. `rank` is the adapter's place in the table."""

    # What the run calls this trainer, as the source of its loss.
    name: str

    def __init__(self, events: TrainerEvents, rank: int) -> None:
        self.events = events
        self.source = Source(self.name, rank)
        self.installed = ExitStack()
        for target, watcher in self.watchers().items():
            around = self._around(watcher)
            if isinstance(target, str):
                self.installed.callback(patch_on_import(target, around, self._missing))
            else:
                self.installed.callback(patch(*target, around))

    def watchers(self) -> Mapping[Target, Watcher]:
        raise NotImplementedError

    def close(self) -> None:
        self.installed.close()

    def _around(self, watcher: Watcher) -> Around:
        start = self.events.guarded(f"follow {self.name}", _start)
        finish = self.events.guarded(f"follow {self.name}", _finish)

        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            watching = start(watcher, args, kwargs)
            if watching is None:
                return original(*args, **kwargs)
            try:
                result = original(*args, **kwargs)
            except BaseException:
                watching.close()
                raise
            finish(watching, result)
            return result

        return around

    def _missing(self, target: str) -> None:
        self.events.warn(
            target,
            f"this release of {self.name} has no {target}, so its step numbers, loss or "
            "checkpoints may go unnoticed",
        )
