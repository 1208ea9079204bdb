"""The probes, and which steps, ranks and names each one takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from distprobe.format.errors import ConfigError, suggest
from distprobe.format.patterns import Pattern, parse_patterns
from distprobe.format.ranges import ALL, Ranges, parse_ranges
from distprobe.format.typed import Limits, configured, parse_choice


@dataclass(frozen=True)
class ProbeType:
    """The `kind` of row that a probe writes, what its patterns match, and its own options."""

    kind: str
    target: str
    options: tuple[str, ...] = ()


PROBES = {
    "grads": ProbeType("grad", "parameter", ("directions", "md5", "grad_level")),
    "unclipped_grads": ProbeType("unclipped_grad", "parameter"),
    "local_grads": ProbeType("local_grad", "parameter"),
    "activations": ProbeType("activation", "module"),
    "activation_grads": ProbeType("activation_grad", "module"),
    "inputs": ProbeType("input", "input"),
    "params": ProbeType("param", "parameter"),
    "buffers": ProbeType("buffer", "buffer"),
    "updates": ProbeType("update", "parameter"),
    "optimizer": ProbeType("optimizer_state", "parameter"),
    "reference": ProbeType("reference", "module"),
    "timing": ProbeType("timing", "step"),
    "setup": ProbeType("setup", "step"),
    "pulse": ProbeType("pulse", "parameter"),
    "preflight": ProbeType("preflight", "input"),
    "operators": ProbeType("operator", "module"),
    "samples": ProbeType("sample", "input"),
}
# These slow a step many times over, so they are in no preset.
_ON_REQUEST = ("reference", "preflight", "operators")
_HEALTH = tuple(name for name in PROBES if name not in ("buffers", "pulse", *_ON_REQUEST))
PRESETS = {
    "health": _HEALTH,
    "monitor": (*_HEALTH, "pulse"),
    "all": tuple(name for name in PROBES if name not in ("pulse", *_ON_REQUEST)),
}
# Under `monitor`, the probes of tensors take the first steps of each attempt, and then four in a
# row at growing intervals.
MONITOR_FIRST_STEPS = 10
MONITOR_STEPS = ",".join(
    [f"{start}-{start + 3}" for start in (50, 100, 200, 500, 1000)]
    + [f"{2000 + offset}-:2000" for offset in range(4)]
)
_ON_EVERY_STEP = ("samples", "timing", "pulse")
DEFAULT_PROBES = ("grads", "activations")
# These kinds of row do not make a step a captured one, and the flight recorder never holds them.
ALWAYS_ON = ("logged", "sample", "saved_param", "timing", "pulse")
SELECTION_KEYS = ("steps", "ranks", "include", "exclude")
# What each of msprobe's levels needs.
GRAD_LEVELS = {"L0": "md5", "L1": "directions", "L2": "directions"}
_Count = Annotated[int, Limits(0, 10**18)]
_COPIES = ("tensors", "directions", "md5")


@dataclass(frozen=True)
class Selection:
    """What one probe captures."""

    probe: str
    steps: Ranges
    ranks: Ranges
    include: tuple[Pattern, ...]
    exclude: tuple[Pattern, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        return PROBES[self.probe].kind

    @property
    def target(self) -> str:
        return PROBES[self.probe].target

    @property
    def copies(self) -> tuple[str, ...]:
        """The options that make this probe copy each tensor, besides writing its row."""
        by_level = GRAD_LEVELS.get(self.options.get("grad_level", ""))
        return tuple(key for key in _COPIES if self.options.get(key) or key == by_level)

    def takes_step(self, step: int, first_step: int | None) -> bool:
        """Whether it takes `step`, in an attempt that began at `first_step`."""
        return step in self.steps or step - (first_step or 0) < self.options.get("first_steps", 0)

    def takes(self, name: str) -> bool:
        if self.include and not any(pattern.covers(name) for pattern in self.include):
            return False
        return not any(pattern.covers(name) for pattern in self.exclude)

    def as_json(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "steps": str(self.steps),
            "ranks": str(self.ranks),
            "include": [pattern.text for pattern in self.include],
            "exclude": [pattern.text for pattern in self.exclude],
            "options": dict(self.options),
        }


def _named(probes: Any) -> Mapping[str, Any]:
    """The probes and presets as they were given, each with its keys."""
    if isinstance(probes, str):
        probes = [name.strip() for name in probes.split(",")]
    if isinstance(probes, list | tuple | set) and all(isinstance(name, str) for name in probes):
        probes = dict.fromkeys(probes)
    if not isinstance(probes, Mapping):
        raise ConfigError(f"probes takes a name, a list of names or a mapping, not {probes!r}")
    return probes


def _own_keys(probes: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Each chosen probe with the keys that were given for it alone, presets expanded."""
    chosen: dict[str, dict[str, Any]] = {}
    # Presets first, so that a probe's own keys override theirs.
    for name in sorted(probes, key=lambda name: name not in PRESETS):
        known = [*PROBES, *PRESETS]
        if name not in known:
            remedy = suggest(str(name), known) or f"; choose from {', '.join(known)}"
            raise ConfigError(f"unknown probe {name!r}{remedy}")
        keys = probes[name] or {}
        if not isinstance(keys, Mapping):
            raise ConfigError(f"probe.{name} takes keys such as steps and include, not {keys!r}")
        options = PROBES[name].options if name in PROBES else ()
        allowed = (*SELECTION_KEYS, "tensors", "first_steps", *options)
        for key in keys:
            if key not in allowed:
                raise ConfigError(f"unknown key 'probe.{name}.{key}'{suggest(str(key), allowed)}")
        for probe in PRESETS.get(name, (name,)):
            given = {key: value for key, value in keys.items() if value is not None}
            if name == "monitor" and probe in _ON_EVERY_STEP:
                given["steps"] = "all"
            chosen.setdefault(probe, {}).update(given)
    return chosen


def parse_selections(probes: Any, shared: Mapping[str, Any]) -> tuple[Selection, ...]:
    """A selection for each of `probes`, which inherits the four selection keys in `shared`."""

    def parse(key: str, value: Any, label: str) -> Any:
        if key in ("steps", "ranks"):
            return parse_ranges("all" if value is None else value, label)
        return parse_patterns(value, label)

    inherited = {key: parse(key, shared.get(key), key) for key in SELECTION_KEYS}
    selections = []
    named = _named(probes)
    scheduled = "monitor" in named and inherited["steps"] == ALL
    for probe, own in _own_keys(named).items():
        if scheduled and probe in _HEALTH and "steps" not in own:
            own = {"steps": MONITOR_STEPS, "first_steps": MONITOR_FIRST_STEPS, **own}
        once = probe == "preflight" or (probe == "operators" and inherited["steps"] == ALL)
        if once and "steps" not in own:
            own = {"steps": 0, "first_steps": 1, **own}
        if probe == "pulse":
            # The norm is the whole model's only if every rank adds its share.
            own["ranks"] = "all"
        keys = dict(inherited)
        for key in SELECTION_KEYS:
            if key in own:
                keys[key] = parse(key, own.pop(key), f"probe.{probe}.{key}")
        for key, value in own.items():
            if key in _COPIES:
                own[key] = configured(bool, value, f"probe.{probe}.{key}")
            elif key == "first_steps":
                own[key] = configured(_Count, value, f"probe.{probe}.{key}")
            elif key == "grad_level":
                own[key] = parse_choice(key, value, {level: level for level in GRAD_LEVELS})
        selections.append(Selection(probe, **keys, options=own))
    return tuple(selections)


def check_ranks(selections: tuple[Selection, ...], world_size: int) -> None:
    """Refuse a rank that the job does not have."""
    for selection in selections:
        if selection.ranks.highest_named >= world_size:
            have = "only rank 0" if world_size == 1 else f"ranks 0-{world_size - 1}"
            raise ConfigError(
                f"ranks={selection.ranks} names rank {selection.ranks.highest_named}, but the "
                f"world size is {world_size}: the job has {have}"
            )
