"""A rank's side of `distprobe steer`. The writer's thread reads and answers the files."""

import itertools
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from distprobe.format.atomic import write_json
from distprobe.format.errors import DistprobeError
from distprobe.format.selection import Selection, check_ranks
from distprobe.format.steering import SteeringFiles, steered, steering_files
from distprobe.format.text import read_json
from distprobe.probe.model.matching import match_patterns, require_matches
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.settings import Settings
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock


@dataclass(frozen=True)
class Switch:
    """A selection that applies from `step` on."""

    step: int
    selections: tuple[Selection, ...]
    shared: dict[str, Any]


class Steering:
    def __init__(
        self, settings: Settings, output: RankOutput, catalog: Catalog, clock: Clock
    ) -> None:
        self._output, self._catalog, self._clock = output, catalog, clock
        self._number = 0
        # The selection that the requests so far lead to, and that of the one awaiting a decision.
        self._latest = (catalog.selections, dict(settings.shared))
        self._proposed: tuple[tuple[Selection, ...], dict[str, Any]] | None = None
        self._answer: dict[str, Any] | None = None
        self._progress: deque[tuple[float, int]] = deque(maxlen=30)
        # Decided switches, for the training thread to take.
        self._switches: deque[Switch] = deque()

    def switch(self, step: int) -> None:
        """On the training thread, as `step` begins: apply the selections that are due."""
        record = self._output.record
        while self._switches and self._switches[0].step <= step:
            switch = self._switches.popleft()
            if switch.step < step:
                late = f"steer was meant for step {switch.step}, and took effect here at {step}"
                self._output.errors.warn(f"steer {step}", late)
            record.earlier_plans.append({"until": step, "plan": record.plan})
            self._catalog.select(switch.selections, switch.shared)
            self._output.writer.flush_soon()

    def poll(self) -> bool:
        """Look for a request or its decision. Returns whether one is awaited."""
        output, step = self._output, self._clock.known_step
        if step is not None:
            self._progress.append((time.monotonic(), step.number))
        files = steering_files(output.folder, output.record.attempt, self._number)
        if self._answer is None and files.request.exists() and self._catalog.models:
            self._answer = {**self._judge(files), **self._pace()}
            write_json(files.answer(output.record.rank), self._answer)
        if self._answer is not None and files.decision.exists():
            answer, self._answer = self._answer, None
            self._number += 1
            at = read_json(files.decision).get("step")
            if isinstance(at, int) and self._proposed is not None:
                self._latest = self._proposed
                self._switches.append(Switch(at, *self._proposed))
                write_json(
                    files.answer(output.record.rank), answer | self._pace() | {"decided": at}
                )
        return self._answer is not None

    def _judge(self, files: SteeringFiles) -> dict[str, Any]:
        models, self._proposed = list(self._catalog.models.values()), None
        try:
            selections, shared = steered(*self._latest, read_json(files.request)["changes"])
            check_ranks(selections, self._output.launch.world_size)
            if all(model.topology.whole_model for model in models):
                require_matches(selections, models)
        except (DistprobeError, AttributeError, LookupError, TypeError, ValueError) as error:
            return {"refusal": str(error)}
        self._proposed = (selections, shared)
        return {"refusal": None, "patterns": match_patterns(selections, models)}

    def _pace(self) -> dict[str, Any]:
        """The current step, and the fastest that steps have gone of late."""
        marks = list(self._progress)
        spans = itertools.pairwise(marks)
        rates = [(later - step) / max(end - start, 0.5) for (start, step), (end, later) in spans]
        return {"step": marks[-1][1] if marks else 0, "steps_per_second": max(rates, default=0.0)}
