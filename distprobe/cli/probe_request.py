"""Turns the keys of `distprobe run`, `env` and `capture` into a `Request`, with no torch."""

import argparse
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from distprobe.cli.config.compose import compose_config
from distprobe.format.attach_config import command_line_keys, parse_config
from distprobe.format.msprobe import read_config
from distprobe.format.ranges import parse_ranges
from distprobe.format.remote.urls import as_url
from distprobe.format.selection import parse_selections
from distprobe.lifecycle.latest import RUNS
from distprobe.lifecycle.request import Request


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """The flags that choose a YAML file of the user's, as `distprobe.capture` has them."""
    parser.epilog = "The keys are those of attach, and probe: see python -m distprobe.capture -h"
    parser.add_argument("-cd", "--config-dir", type=Path, metavar="DIR", help="your config folder")
    parser.add_argument("-cn", "--config-name", metavar="NAME", help="a YAML file in that folder")


def attach_keys(config: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of `attach` in a composed configuration."""
    keys = {key: config[key] for key in command_line_keys()}
    for group in ("dp_group", "tp_group"):
        # To `attach` a number is one rank, but a command line is the same on every rank.
        if type(keys.get(group)) is int:
            keys[group] = {"size": keys[group]}
    return keys | {"probes": config.get("probe")}


def make_request(keys: Mapping[str, Any], recorded: Mapping[str, Any] | None = None) -> Request:
    """Check `keys` as far as is possible before the ranks exist. Each rank checks the rest."""
    checked = parse_config({key: value for key, value in keys.items() if key != "probes"})
    shared = {"include": checked.include, "exclude": checked.exclude}
    for key, value in (("steps", checked.steps), ("ranks", checked.ranks)):
        shared[key] = parse_ranges("all" if value is None else value, key)
    parse_selections(keys["probes"] or (), shared)
    if checked.msprobe_config is not None:
        read_config(checked.msprobe_config)
    paths = {"run_dir": checked.run_dir, "msprobe_config": checked.msprobe_config}
    absolute = {
        key: path and (as_url(path) or str(Path(path).expanduser().absolute()))
        for key, path in paths.items()
    }
    settled = {"merge": checked.merge, "list_names": checked.list_names, "config": recorded}
    return Request({**keys, **absolute, **settled}, str(RUNS.absolute()))


def typed_keys(args: argparse.Namespace, overrides: Sequence[str]) -> dict[str, Any]:
    """The arguments of `attach` that a command line of `run` or `env` asks for."""
    return attach_keys(compose_config("run", overrides, args.config_dir, args.config_name))
