"""`attach`'s keys stand in one dataclass, and one converter reads them as people type them."""

import dataclasses
import math
import re
from pathlib import Path

import numpy as np
import pytest

from distprobe import ConfigError
from distprobe.cli.config.compose import compose_config
from distprobe.format.attach_config import AttachConfig, AttachKeys, command_line_keys, parse_config


def test_editors_are_shown_exactly_the_keys_that_exist():
    assert list(AttachKeys.__annotations__) == [f.name for f in dataclasses.fields(AttachConfig)]


def test_the_command_line_has_the_defaults_of_attach():
    composed = compose_config("capture")
    assert parse_config({key: composed[key] for key in command_line_keys()}) == AttachConfig()


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs/config.md").read_text()
    assert [key for key in command_line_keys() if not re.search(rf"\|.*`{key}`", manual)] == []


@pytest.mark.parametrize(
    ("key", "given", "meant"),
    [
        ("sketch", "010", 10),
        ("sketch", np.int64(16), 16),
        ("flight", 1e3, 1000),
        ("histogram", np.False_, False),
        ("histogram", "TRUE", True),
        ("start_step", None, "auto"),
        ("start_step", "7", 7),
        ("merge", "False", False),
        ("flight_spike", math.inf, math.inf),
        ("tensors_budget", "1.5 MiB", 1572864),
        ("bounds", "-1,0,1", (-1.0, 0.0, 1.0)),
        ("run_dir", Path("runs/é"), "runs/é"),
    ],
)
def test_a_value_means_what_was_typed(key, given, meant):
    value = getattr(parse_config({key: given}), key)
    assert (value, type(value)) == (meant, type(meant))


@pytest.mark.parametrize("value", [True, 1.5, "ten", -1, math.nan, [1], None, 10**30])
def test_what_is_no_count_is_refused_by_name(value):
    with pytest.raises(ConfigError, match=r"^flight is "):
        parse_config({"flight": value})
