"""How `distprobe steer` and a running job agree on a new selection, through small files.

The command writes request N. Each rank answers whether it can apply the request, and which step it
is at. Once all have agreed, the command writes a decision with a step that no rank has reached.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distprobe.format.errors import ConfigError, suggest
from distprobe.format.folder import RunFolder
from distprobe.format.selection import PRESETS, SELECTION_KEYS, Selection, parse_selections


@dataclass(frozen=True)
class SteeringFiles:
    """The files of one request."""

    root: Path

    @property
    def request(self) -> Path:
        """The file that the command writes first, which holds `{"changes": {key: value}}`."""
        return self.root / "request.json"

    @property
    def decision(self) -> Path:
        """The file that holds `{"step": N}`, where N is null if the request was withdrawn."""
        return self.root / "decision.json"

    def answer(self, rank: int) -> Path:
        """The file in which `rank` answers the request.

        It holds `refusal`, the `patterns` that match, `step` and `steps_per_second`, and later
        `decided`.
        """
        return self.root / f"rank-{rank:05d}.json"


def steering_files(folder: RunFolder, attempt: int, number: int) -> SteeringFiles:
    return SteeringFiles(folder.attempt(attempt) / "steer" / f"{number:04d}")


def _listed(value: str) -> Any:
    """`[a,b]` as a list. A glob such as `[qk]_proj` stays as it is."""
    if value in ("", "null", "[]"):
        return []
    inner = value[1:-1]
    bracketed = value.startswith("[") and value.endswith("]") and "]" not in inner.split("[")[0]
    return inner if bracketed else value


def parse_changes(words: Sequence[str]) -> dict[str, Any]:
    """Read `key=value` words: `probe`, the four selection keys, and `probe.NAME.KEY`."""
    changes = {}
    for word in words:
        key, equals, value = word.lstrip("+").partition("=")
        key = "probe" if key == "probes" else key
        known = ["probe", *SELECTION_KEYS]
        if not equals:
            raise ConfigError(f"{word!r} is not key=value, as in steps=0-:10")
        if key not in known and not (key.startswith("probe.") and key.count(".") == 2):
            remedy = suggest(key, known) or f"; it takes {', '.join(known)} and probe.NAME.KEY"
            raise ConfigError(f"steer cannot change {key!r}{remedy}")
        changes[key] = _listed(value)
    return changes


def steered(
    selections: Sequence[Selection], shared: Mapping[str, Any], changes: Mapping[str, Any]
) -> tuple[tuple[Selection, ...], dict[str, Any]]:
    """The selections and shared keys after `changes`. A shared key applies to every probe."""
    overrides = {key: changes[key] for key in SELECTION_KEYS if key in changes}
    current = {}
    for selection in selections:
        own = selection.as_json()
        current[selection.probe] = {key: own[key] for key in SELECTION_KEYS} | own["options"]
    wanted = parse_selections(changes.get("probe", current), {})
    # Only `monitor` brings steps of its own, and they replace those that a probe had.
    if any(selection.options.get("first_steps") for selection in wanted) and "probe" in changes:
        for selection in wanted:
            schedule = {"steps": str(selection.steps), **selection.options}
            current[selection.probe] = current.get(selection.probe, {}) | schedule
    probes = {each.probe: current.get(each.probe, {}) | overrides for each in wanted}
    for key, value in changes.items():
        if key.startswith("probe."):
            _, name, own_key = key.split(".")
            for probe in PRESETS.get(name, (name,)):
                probes.setdefault(probe, {})[own_key] = value
    shared = {**shared, **overrides}
    return parse_selections(probes, shared), shared
