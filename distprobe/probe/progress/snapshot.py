"""Makes a dump: where the rank is, in its code, its model and its collectives."""

import re
import statistics
import threading
import time
from typing import Any

from distprobe.format.stalls.dumps import Dump
from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.graph_capture import CAPTURE
from distprobe.probe.model.wrappers import unwrap
from distprobe.probe.progress import stacks
from distprobe.probe.progress.collectives import group_ranks, recent_collectives
from distprobe.probe.progress.position import Position
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock, Phase

# NCCL's recorder can block on a faulty driver, and the stacks are worth having without it.
_COLLECTIVES_TIMEOUT = 5.0
_DDP_UNUSED = re.compile(r"Parameter indices which did not receive grad for rank \d+: ([\d ]+)")


def usual_step(position: Position) -> float | None:
    durations = position.durations.copy()
    return statistics.median_low(durations) if durations else None


class Snapshots:
    def __init__(
        self, position: Position, catalog: Catalog, clock: Clock, errors: ErrorReporter
    ) -> None:
        self._position, self._catalog, self._clock = position, catalog, clock
        self._errors = errors

    def take(self, reason: str, error: BaseException | None = None, moving: bool = False) -> Dump:
        """With `error`, the stack is the one at which it was raised."""
        position, clock, names = self._position, self._clock, self._module_names()
        if error is None:
            frames = stacks.frames_of_thread(position.thread)
        else:
            frames = stacks.frames_of_error(error)
        stack, module = stacks.texts(frames), stacks.innermost_module(frames, names)
        del frames
        step = None if clock.known_step is None else clock.known_step.number
        return Dump(
            reason=reason,
            time=time.time(),
            stack=stack,
            idle_seconds=max(0.0, time.monotonic() - position.moved),
            step_seconds=usual_step(position),
            step=clock.next_number if clock.phase is Phase.ENDED else step,
            phase=position.phase,
            module=module,
            moving=moving,
            threads=stacks.other_threads(but=position.thread),
            modules_run=[names[key] for key in list(position.units) if key in names],
            modules_unused=self._unused_modules(error, names),
            **self._collectives(),
        )

    def _module_names(self) -> dict[int, str]:
        models = list(self._catalog.models.values())
        named = [pair for model in models for pair in list(model.modules.items())]
        return {id(each): name for name, module in named for each in (module, unwrap(module))}

    def _unused_modules(self, error: BaseException | None, names: dict[int, str]) -> list[str]:
        """The outermost modules whose parameters DDP's error lists by their numbers."""
        wrappers = [m.ddp for m in self._catalog.models.values() if m.ddp is not None]
        if len(wrappers) != 1 or not (listed := _DDP_UNUSED.search(str(error))):
            return []
        reduced = list(map(id, torch_private.reduced_parameters(wrappers[0])))
        unused = {reduced[int(n)] for n in listed[1].split() if int(n) < len(reduced)}
        found = []
        for module in wrappers[0].modules():
            own = {id(parameter) for parameter in module.parameters()}.intersection(reduced)
            if own and own <= unused and id(module) in names:
                found.append(names[id(module)])
                unused -= own
        return found

    def _collectives(self) -> dict[str, Any]:
        found: dict[str, Any] = {}

        def read() -> None:
            try:
                groups = group_ranks()
                # An event query from this thread would kill the capture of a CUDA graph.
                collectives = recent_collectives(may_call_cuda=not CAPTURE.graphs)
                found.update(groups=groups, collectives=collectives)
            except Exception as error:
                self._errors.report_later("list the recent collectives", error)

        reader = threading.Thread(target=read, name="distprobe-collectives", daemon=True)
        try:
            reader.start()
        except RuntimeError:
            # Python 3.12 starts no thread once it is exiting.
            read()
        else:
            reader.join(_COLLECTIVES_TIMEOUT)
        return dict(found)
