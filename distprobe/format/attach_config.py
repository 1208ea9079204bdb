"""The keys of `attach` and `distprobe.capture`: their types, defaults and one line of help each.

This needs no torch, so that a command line is checked before torch is imported.
"""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal, TypedDict

from distprobe.format.errors import ConfigError, suggest
from distprobe.format.typed import Limits, configured, parse_choice

Count = Annotated[int, Limits(0, 10**18)]


def _path(key: str, value: Any) -> str:
    if not (isinstance(value, str | os.PathLike) and str(value)):
        raise ConfigError(f"{key} is {value!r}; it takes a path")
    return os.fspath(value)


def _start_step(key: str, value: Any) -> int | str:
    return "auto" if value in ("auto", None) else configured(Count, value, key)


def _bounds(key: str, value: Any) -> tuple[float, ...]:
    try:
        if isinstance(value, int | float):
            return (float(value),)
        return tuple(map(float, value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        raise ConfigError(f"{key} is {value!r}; it takes ascending numbers: [-1,0,1]") from None


def _merge(key: str, value: Any) -> bool | str:
    return parse_choice(key, value, {"auto": "auto", "true": True, "false": False})


def _size(key: str, value: Any) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([kmgt]?)(i?)b?", str(value).lower())
    if not found:
        raise ConfigError(f"{key} is {value!r}; it takes a size such as 500MB or 2GB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _factor(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 1:
        raise ConfigError(f"{key} is {value!r}; it takes a number above 1")
    return float(value)


def _stall_seconds(key: str, value: Any) -> float:
    if (seconds := configured(float, value, key)) != 0 and seconds < 0.1:
        raise ConfigError(f"{key} is {value!r}; it takes at least 0.1, or 0 to turn it off")
    return seconds


def _key(default: Any, about: str) -> Any:
    return field(default=default, metadata={"about": about})


@dataclass(frozen=True)
class AttachConfig:
    """`attach`'s keys, checked. Those with a line of help are on the command line too."""

    run_dir: Annotated[str, _path] | None = _key(None, "null: a new folder under runs/")
    # The four selection keys are parsed together with each probe's own, in selection.py.
    steps: Any = _key("all", "7, 0-3, 0-99:10, 100-, 0-:10 or 0,5,9")
    ranks: Any = _key("all", "written as steps are")
    include: Any = _key(None, "globs on names, or re: and a regex")
    exclude: Any = _key(None, "written as include is")
    start_step: Annotated[int | str, _start_step] = _key("auto", "the number of the first step")
    histogram: bool = _key(True, "count each tensor's values by their exponent")
    sketch: Count = _key(64, "0 turns it off")
    bounds: Annotated[tuple[float, ...], _bounds] | None = _key(None, "such as [-1,0,1]")
    merge: Annotated[bool | str, _merge] = _key("auto", "auto: after a job on one node")
    list_names: bool = _key(False, "print what each probe would capture, and stop")
    log_backward: bool = _key(False, "take the loss from backward(), not from the trainer")
    msprobe_config: Annotated[str, _path] | None = _key(None, "msprobe's config.json")
    on_error: Literal["warn", "raise"] = _key("warn", "or raise")
    tensors_budget: Annotated[int, _size] | None = _key(
        None, "bytes a rank for probe.NAME.tensors=true; null: 1GB"
    )
    device_budget: Annotated[int, _size] | None = _key(
        None, "bytes of a GPU's memory for copies of tensors; null: 256MB"
    )
    disk_budget: Annotated[int, _size] | None = _key(
        None, "bytes of shards, past which capture thins; null: 100GB for monitor, else no limit"
    )
    flight: Count = _key(0, "keep this many steps in memory, and write only around a breakage")
    flight_after: Count = _key(2, "steps written after it")
    flight_spike: Annotated[float, _factor] = _key(
        10.0, "a spike is this many times a tensor's recent highest rms"
    )
    stop_on_nan: bool = _key(
        False, "end the job before the optimizer applies a non-finite gradient"
    )
    stall_seconds: Annotated[float, _stall_seconds] = _key(
        30.0, "write the stacks after so long with no progress; 0 turns it off"
    )
    # How a trainer that shards by hand has laid the model out. The probe checks these.
    dp_group: Any = _key(None, "a size, [[0,2],[1,3]], or a function's dotted name")
    tp_group: Any = _key(None, "written as dp_group is")
    shard_dims: Any = _key(None, "what tp_group splits, such as {*.up.weight:0}")
    first_rank: Any = _key(None, "the lowest rank of each pipeline stage, such as [0,8]")
    # The job's own settings, to be stored with the run.
    config: dict[str, Any] | None = None


class AttachKeys(TypedDict, total=False):
    """What callers may pass for each field of `AttachConfig`, for editors and type checkers."""

    run_dir: str | os.PathLike[str] | None
    steps: str | int | Sequence[str | int] | None
    ranks: str | int | Sequence[str | int] | None
    include: str | Sequence[str] | None
    exclude: str | Sequence[str] | None
    start_step: int | Literal["auto"] | None
    histogram: bool
    sketch: int
    bounds: str | float | Sequence[float] | None
    merge: bool | Literal["auto"]
    list_names: bool
    log_backward: bool
    msprobe_config: str | os.PathLike[str] | None
    on_error: Literal["warn", "raise"]
    tensors_budget: str | int | None
    device_budget: str | int | None
    disk_budget: str | int | None
    flight: int
    flight_after: int
    flight_spike: float
    stop_on_nan: bool
    stall_seconds: float
    dp_group: Any
    tp_group: Any
    shard_dims: Mapping[str, int | tuple[int, int]] | None
    first_rank: int | str | Sequence[int] | None
    config: Mapping[str, Any] | None


def command_line_keys() -> dict[str, tuple[Any, str]]:
    """The keys that can be typed on a command line, each with its default and its help."""
    offered = (key for key in fields(AttachConfig) if key.metadata)
    return {key.name: (key.default, key.metadata["about"]) for key in offered}


def parse_config(keys: Mapping[str, Any]) -> AttachConfig:
    """Check `attach`'s keyword arguments."""
    known = [key.name for key in fields(AttachConfig)]
    for key in keys:
        if key not in known:
            raise ConfigError(f"unknown key {key!r}{suggest(key, [*known, 'probes'])}")
    return configured(AttachConfig, keys)
