"""What a probe works from: `attach`'s keys, and what follows from them on this rank."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from distprobe.format.attach_config import AttachConfig, parse_config
from distprobe.format.msprobe import DEFAULT_BOUNDS, MsprobeConfig, read_config
from distprobe.format.names import unwrapped
from distprobe.format.patterns import parse_patterns
from distprobe.format.ranges import parse_ranges
from distprobe.format.selection import DEFAULT_PROBES, Selection, check_ranks, parse_selections
from distprobe.probe.launch import current_launch
from distprobe.probe.model.topology import Declared, parse_declared
from distprobe.stats import StatsOptions

_DEFAULT_BUDGET = 10**9
_MONITOR_DISK_BUDGET = 100 * 10**9
_DEFAULT_DEVICE_BUDGET = 256 * 10**6
# msprobe's files are of no use with some left out.
_MSPROBE_BUDGET = 10**15


@dataclass(frozen=True)
class FlightOptions:
    # How many steps are kept, the one that breaks included. 0 writes every step.
    steps: int
    # How many steps are written after it.
    after: int
    # A spike is an rms this many times the tensor's highest of late.
    spike: float


@dataclass(frozen=True)
class Settings:
    keys: AttachConfig
    selections: tuple[Selection, ...]
    # The four selection keys as they were given for all probes.
    shared: Mapping[str, Any]
    stats: StatsOptions
    declared: Declared
    msprobe: MsprobeConfig | None

    @property
    def run_dir(self) -> str | None:
        return self.keys.run_dir

    @property
    def start_step(self) -> int | None:
        return self.keys.start_step if isinstance(self.keys.start_step, int) else None

    @property
    def merge(self) -> bool | None:
        """None merges if the job ran on one node."""
        return self.keys.merge if isinstance(self.keys.merge, bool) else None

    @property
    def raise_errors(self) -> bool:
        return self.keys.on_error == "raise"

    @property
    def tensors_budget(self) -> int:
        if self.keys.tensors_budget is not None:
            return self.keys.tensors_budget
        return _MSPROBE_BUDGET if self.msprobe else _DEFAULT_BUDGET

    @property
    def device_budget(self) -> int:
        given = self.keys.device_budget
        return _DEFAULT_DEVICE_BUDGET if given is None else given

    @property
    def disk_budget(self) -> int | None:
        monitors = any(selection.probe == "pulse" for selection in self.selections)
        given = self.keys.disk_budget
        return _MONITOR_DISK_BUDGET if given is None and monitors else given

    @property
    def flight(self) -> FlightOptions:
        return FlightOptions(self.keys.flight, self.keys.flight_after, self.keys.flight_spike)

    @property
    def config(self) -> dict[str, Any]:
        """What the attempt's record says that the job was asked to do."""
        resolved = {
            "probe": {selection.probe: selection.as_json() for selection in self.selections},
            "start_step": self.keys.start_step,
            "histogram": self.stats.histogram,
            "sketch": self.stats.sketch,
            "bounds": list(self.stats.bounds),
            "flight": self.keys.flight,
        }
        if self.msprobe:
            resolved["msprobe_bounds"] = list(self.msprobe.bounds)
        return resolved | (self.keys.config or {})


def _for_msprobe(selections: tuple[Selection, ...], config: MsprobeConfig) -> tuple[Selection, ...]:
    """`selections` with the grads probe that msprobe's config asks for."""
    names = [f"re:{re.escape(unwrapped(name))}" for name in config.param_list]
    # msprobe's names are exact, and they read better in messages as they were written.
    patterns = parse_patterns(names, "param_list")
    include = tuple(
        replace(p, text=unwrapped(n)) for p, n in zip(patterns, config.param_list, strict=True)
    )
    own = next((s.options for s in selections if s.probe == "grads"), {})
    options = {**own, "grad_level": config.level}
    grads = Selection("grads", config.steps, config.ranks, include, (), options)
    return (grads, *(selection for selection in selections if selection.probe != "grads"))


def parse_settings(probes: Any = None, **given: Any) -> Settings:
    """Check `attach`'s arguments, with no side effect."""
    keys, launch = parse_config(given), current_launch()
    shared = {"include": keys.include, "exclude": keys.exclude}
    for key, value in (("steps", keys.steps), ("ranks", keys.ranks)):
        shared[key] = parse_ranges("all" if value is None else value, key)
    msprobe = None if keys.msprobe_config is None else read_config(keys.msprobe_config)
    if probes is None:
        probes = () if msprobe else DEFAULT_PROBES
    selections = parse_selections(probes, shared)
    if msprobe:
        selections = _for_msprobe(selections, msprobe)
    if keys.flight and all(selection.probe != "inputs" for selection in selections):
        selections += parse_selections("inputs", shared)
    check_ranks(selections, launch.world_size)
    bounds = keys.bounds or ()
    if any(selection.options.get("grad_level") == "L2" for selection in selections):
        bounds = tuple(map(float, msprobe.bounds if msprobe else bounds or DEFAULT_BOUNDS))
    declared = parse_declared(
        keys.dp_group, keys.tp_group, keys.shard_dims, keys.first_rank, launch
    )
    stats = StatsOptions(keys.histogram, keys.sketch, bounds)
    return Settings(keys, selections, shared, stats, declared, msprobe)
