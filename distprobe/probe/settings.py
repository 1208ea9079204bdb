"""The arguments of `attach`, checked and frozen."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distprobe.format.errors import ConfigError, suggest
from distprobe.format.selection import DEFAULT_PROBES, Selection, check_ranks, parse_selections
from distprobe.probe.launch import current_launch
from distprobe.probe.topology import Declared, parse_declared
from distprobe.stats import StatsOptions


@dataclass(frozen=True)
class Settings:
    selections: tuple[Selection, ...]
    run_dir: str | None
    start_step: int | None
    stats: StatsOptions
    # None merges if the job ran on one node.
    merge: bool | None
    list_names: bool
    raise_errors: bool
    declared: Declared
    config: Mapping[str, Any]


def _choice(key: str, value: Any, choices: Mapping[Any, Any]) -> Any:
    for choice, meaning in choices.items():
        if str(value).lower() == str(choice).lower():
            return meaning
    raise ConfigError(f"{key} is {value!r}; it takes {' or '.join(map(str, choices))}")


def _flag(key: str, value: Any) -> bool:
    return bool(_choice(key, value, {"true": True, "false": False}))


def _count(key: str, value: Any) -> int:
    if not str(value).isdecimal() or len(str(value)) > 18:
        raise ConfigError(f"{key} is {value!r}; it takes a whole number, 0 or more")
    return int(value)


def _bounds(value: Any) -> tuple[float, ...]:
    try:
        if value is None or isinstance(value, int | float):
            return () if value is None else (float(value),)
        return tuple(map(float, value.split(",") if isinstance(value, str) else value))
    except (TypeError, ValueError):
        raise ConfigError(f"bounds is {value!r}; it takes ascending numbers: [-1,0,1]") from None


def _parse(
    probes: Any = DEFAULT_PROBES,
    run_dir: Any = None,
    steps: Any = "all",
    ranks: Any = "all",
    include: Any = None,
    exclude: Any = None,
    start_step: Any = "auto",
    histogram: Any = True,
    sketch: Any = 64,
    bounds: Any = None,
    merge: Any = "auto",
    list_names: Any = False,
    msprobe_config: Any = None,
    on_error: Any = "warn",
    dp_group: Any = None,
    tp_group: Any = None,
    shard_dims: Any = None,
    first_rank: Any = None,
    config: Any = None,
) -> Settings:
    shared = {"steps": steps, "ranks": ranks, "include": include, "exclude": exclude}
    selections = parse_selections(DEFAULT_PROBES if probes is None else probes, shared)
    launch = current_launch()
    check_ranks(selections, launch.world_size)
    if run_dir is not None and not (isinstance(run_dir, str | os.PathLike) and str(run_dir)):
        raise ConfigError(f"run_dir is {run_dir!r}; it takes the path of a folder")
    stats = StatsOptions(_flag("histogram", histogram), _count("sketch", sketch), _bounds(bounds))
    resolved = {
        "probe": {selection.probe: selection.as_json() for selection in selections},
        "start_step": start_step,
        "histogram": stats.histogram,
        "sketch": stats.sketch,
        "bounds": list(stats.bounds),
    }
    return Settings(
        selections=selections,
        run_dir=None if run_dir is None else os.fspath(run_dir),
        start_step=None if start_step in ("auto", None) else _count("start_step", start_step),
        stats=stats,
        merge=_choice("merge", merge, {"auto": None, "true": True, "false": False}),
        list_names=_flag("list_names", list_names),
        raise_errors=_choice("on_error", on_error, {"warn": False, "raise": True}),
        declared=parse_declared(dp_group, tp_group, shard_dims, first_rank, launch),
        config={**resolved, **(config or {})},
    )


def parse_settings(**keys: Any) -> Settings:
    """Check `attach`'s keyword arguments, with no side effect."""
    known = inspect.signature(_parse).parameters
    for key in keys:
        if key not in known:
            raise ConfigError(f"unknown key {key!r}{suggest(key, known)}")
    return _parse(**keys)
