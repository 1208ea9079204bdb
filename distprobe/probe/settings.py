"""The arguments of `attach`, checked and frozen."""

import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from distprobe.format.errors import ConfigError, suggest
from distprobe.format.msprobe import DEFAULT_BOUNDS, MsprobeConfig, check_dump_path, read_config
from distprobe.format.names import unwrapped
from distprobe.format.patterns import parse_patterns
from distprobe.format.ranges import parse_ranges
from distprobe.format.selection import (
    DEFAULT_PROBES,
    Selection,
    check_ranks,
    parse_choice,
    parse_flag,
    parse_selections,
)
from distprobe.probe.launch import current_launch, restart_count
from distprobe.probe.model.topology import Declared, parse_declared
from distprobe.probe.output.flight import FlightOptions
from distprobe.stats import StatsOptions


@dataclass(frozen=True)
class Settings:
    selections: tuple[Selection, ...]
    # The four selection keys as they were given for all probes.
    shared: Mapping[str, Any]
    run_dir: str | None
    start_step: int | None
    stats: StatsOptions
    # None merges if the job ran on one node.
    merge: bool | None
    list_names: bool
    raise_errors: bool
    declared: Declared
    tensors_budget: int
    flight: FlightOptions
    stop_on_nan: bool
    log_backward: bool
    msprobe: MsprobeConfig | None
    config: Mapping[str, Any]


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


def _size(key: str, value: Any) -> int:
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([kmgt]?)(i?)b?", str(value).lower())
    if not found:
        raise ConfigError(f"{key} is {value!r}; it takes a size such as 500MB or 2GB")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _factor(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 1:
        raise ConfigError(f"{key} is {value!r}; it takes a number above 1")
    return float(value)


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


def _parse(
    probes: Any = None,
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
    tensors_budget: Any = None,
    flight: Any = 0,
    flight_after: Any = 2,
    flight_spike: Any = 10.0,
    stop_on_nan: Any = False,
    log_backward: Any = False,
    dp_group: Any = None,
    tp_group: Any = None,
    shard_dims: Any = None,
    first_rank: Any = None,
    config: Any = None,
) -> Settings:
    shared = {"include": include, "exclude": exclude}
    for key, value in (("steps", steps), ("ranks", ranks)):
        shared[key] = parse_ranges("all" if value is None else value, key)
    msprobe = None if msprobe_config is None else read_config(str(msprobe_config))
    if probes is None:
        probes = () if msprobe else DEFAULT_PROBES
    selections = parse_selections(probes, shared)
    if msprobe:
        selections = _for_msprobe(selections, msprobe)
    if any(selection.options.get("grad_level") == "L2" for selection in selections):
        bounds = msprobe.bounds if msprobe else bounds or DEFAULT_BOUNDS
    if tensors_budget is None:
        # msprobe's files are of no use with some left out.
        tensors_budget = "1000TB" if msprobe else "1GB"
    recorder = FlightOptions(
        _count("flight", flight),
        _count("flight_after", flight_after),
        _factor("flight_spike", flight_spike),
    )
    if recorder.steps and all(selection.probe != "inputs" for selection in selections):
        selections += parse_selections("inputs", shared)
    launch = current_launch()
    check_ranks(selections, launch.world_size)
    if run_dir is not None and not (isinstance(run_dir, str | os.PathLike) and str(run_dir)):
        raise ConfigError(f"run_dir is {run_dir!r}; it takes the path of a folder")
    # A job that restarts with no run_dir goes back to a run that has no name yet.
    if msprobe and not (restart_count() or parse_flag("list_names", list_names)):
        check_dump_path(msprobe.dump_path, None if run_dir is None else os.fspath(run_dir))
    stats = StatsOptions(
        parse_flag("histogram", histogram), _count("sketch", sketch), _bounds(bounds)
    )
    resolved = {
        "probe": {selection.probe: selection.as_json() for selection in selections},
        "start_step": start_step,
        "histogram": stats.histogram,
        "sketch": stats.sketch,
        "bounds": list(stats.bounds),
        "flight": recorder.steps,
        **({"msprobe_bounds": list(msprobe.bounds)} if msprobe else {}),
    }
    return Settings(
        selections=selections,
        shared=shared,
        run_dir=None if run_dir is None else os.fspath(run_dir),
        start_step=None if start_step in ("auto", None) else _count("start_step", start_step),
        stats=stats,
        merge=parse_choice("merge", merge, {"auto": None, "true": True, "false": False}),
        list_names=parse_flag("list_names", list_names),
        raise_errors=parse_choice("on_error", on_error, {"warn": False, "raise": True}),
        declared=parse_declared(dp_group, tp_group, shard_dims, first_rank, launch),
        tensors_budget=_size("tensors_budget", tensors_budget),
        flight=recorder,
        stop_on_nan=parse_flag("stop_on_nan", stop_on_nan),
        log_backward=parse_flag("log_backward", log_backward),
        msprobe=msprobe,
        config={**resolved, **(config or {})},
    )


def parse_settings(**keys: Any) -> Settings:
    """Check `attach`'s keyword arguments, with no side effect."""
    known = inspect.signature(_parse).parameters
    for key in keys:
        if key not in known:
            raise ConfigError(f"unknown key {key!r}{suggest(key, known)}")
    return _parse(**keys)
