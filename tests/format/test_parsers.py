"""Ranges, patterns, names and text files."""

import codecs
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distprobe import ConfigError, InputError
from distprobe.format.names import unwrapped
from distprobe.format.patterns import parse_patterns
from distprobe.format.ranges import format_numbers, parse_ranges
from distprobe.format.text import read_text

seeded = settings(derandomize=True, deadline=None, max_examples=300, database=None)


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, [7]),
        ("0-3", [0, 1, 2, 3]),
        ("0-20:10", [0, 10, 20]),
        ("27-", [27, 28, 29]),
        ("5-:10", [5, 15, 25]),
        ("0, 5,9", [0, 5, 9]),
        ("010", [10]),
        (["1-2", 8], [1, 2, 8]),
        (range(0, 6, 2), [0, 2, 4]),
        ("28-999999999999", [28, 29]),
        ("all", list(range(30))),
    ],
)
def test_ranges_include_both_ends(value, expected):
    ranges = parse_ranges(value, "steps")
    assert [number for number in range(30) if number in ranges] == expected


@pytest.mark.parametrize(
    "value", ["3-1", "0-9:0", "10:20", "-1", "", [], 1.5, True, "1" * 5000, "٣"]
)
def test_a_bad_range_names_its_key(value):
    with pytest.raises(ConfigError, match=r"^steps"):
        parse_ranges(value, "steps")


@seeded
@given(st.text("0123456789-:, al[]", max_size=12))
def test_any_range_text_is_refused_or_survives_being_printed(text):
    with suppress(ConfigError):
        ranges = parse_ranges(text, "steps")
        again = parse_ranges(str(ranges), "steps")
        assert all((number in ranges) == (number in again) for number in range(100))


@seeded
@given(st.sets(st.integers(0, 40), min_size=1))
def test_formatted_numbers_read_back(numbers):
    ranges = parse_ranges(format_numbers(numbers), "ranks")
    assert {number for number in range(50) if number in ranges} == numbers


NAMES = ["layers.3.mlp.weight", "layers.30.mlp.weight", "layers.1.q_proj.bias", "odd[0].weight"]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("layers.3", [0]),
        ("layers.[0-3]", [0, 2]),
        ("*.{q,k}_proj", [2]),
        ("layers.1, layers.30", [1, 2]),
        (r"re:layers\.\d{2,3}", [1]),
        ("module._orig_mod.layers.3", [0]),
        ("odd[0]", [3]),
        ("mlp", []),
    ],
)
def test_a_pattern_takes_a_name_and_what_lies_below_it(value, expected):
    patterns = parse_patterns(value, "include")
    assert [n for n, name in enumerate(NAMES) if any(p.covers(name) for p in patterns)] == expected


@seeded
@given(st.text("ab.*?[]{},!-\\()re:", max_size=14))
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_any_pattern_is_refused_or_matches_its_own_text(text):
    with suppress(ConfigError):
        assert all(pattern.covers(pattern.text) for pattern in parse_patterns([text], "include"))


@pytest.mark.parametrize("value", ["{a,b}" * 40, "a" * 5000, "re:" + "(" * 2000, [None]])
def test_patterns_past_the_limits_are_refused(value):
    with pytest.raises(ConfigError, match=r"^include"):
        parse_patterns(value, "include")


def test_wrapper_prefixes_go_from_the_middle_of_a_name_too():
    name = "module._orig_mod.layers.0._checkpoint_wrapped_module._fsdp_wrapped_module.module.weight"
    assert unwrapped(name) == "layers.0.module.weight"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café one\r\ntwo\rthree\n".encode(encoding))
    assert read_text(tmp_path / "text") == "café one\ntwo\nthree\n"


def test_bytes_that_are_no_text_are_reported_with_their_line(tmp_path):
    (tmp_path / "text").write_bytes(codecs.BOM_UTF8 + b"one\ncaf\xe9\n")
    with pytest.raises(InputError, match="line 2"):
        read_text(tmp_path / "text")
