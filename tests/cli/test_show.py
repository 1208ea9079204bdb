"""`distprobe show`."""

import io
import sys

import numpy as np
import pytest
from rich.cells import cell_len

from distprobe.cli import main
from distprobe.format.folder import create_folder
from tests.analysis.runs import row, write_run

LONG = "encoder.[bold]layers.7." + "很长的名字." * 12 + "weight"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    rows = []
    for step in range(40):
        series = {"flat": 1.0, "spike": 1e6 if step == 21 else 1.0, LONG: 1.234e-100 * 2.0**step}
        series["broken"] = np.nan if step >= 30 else 1.0
        for seq, (name, value) in enumerate(series.items()):
            rows.append(
                row(
                    [value], kind="activation", name=name, seq=seq, step=step, attempt=int(step > 9)
                )
            )
    rows += [row([1e9], kind="activation", name="flat", step=10)]
    rows += [
        row([np.inf if i == 150 else 1.0], name=f"layers.{i}.w", seq=200 - i) for i in range(200)
    ]
    records = {0: {"status": "running"}, 1: None, 2: None}
    return str(
        write_run(
            tmp_path_factory.mktemp("run"), rows, world_size=3, ranks="0-1", records=records
        ).root
    )


@pytest.fixture
def show(root, capsys):
    def run(*flags):
        assert main(["show", root, *flags]) == 0
        return capsys.readouterr().out

    return run


def line(text, start):
    return next(each for each in text.splitlines() if each.startswith(start))


def test_it_is_plain_compact_and_fits_100_columns(show):
    lines = show().splitlines()[1:]
    assert max(map(cell_len, lines)) <= 100
    assert len(lines) < 150
    assert not any("\x1b" in each for each in lines)


def test_trends_keep_spikes_and_nans_and_use_the_latest_attempt(show):
    text = show("--kind", "activations")
    assert line(text, "flat").split()[1:] == ["1", "1", "1", "▁" * 16, "incomplete"]
    assert line(text, "spike").split()[-2] == "▁" * 7 + "█" + "▁" * 8
    assert line(text, "broken").endswith("!!!!!  NaN@30")
    assert line(text, "encoder.[bold]").split()[-2].endswith("▇██")
    assert "latest attempt: 0 for 0-9, 1 for 10-39" in text


def test_a_long_table_keeps_the_tensors_in_trouble_and_all_lists_the_rest(show):
    assert "Inf@0" in line(show(), "layers.150.w")
    text = show("--all")
    names = [each.split()[0] for each in text.splitlines() if each.startswith("layers.")]
    assert (names, LONG in text) == ([f"layers.{i}.w" for i in range(200)], True)


def test_coverage_names_hung_and_missing_ranks_but_not_those_left_out(show):
    text = show("--kind", "input")
    assert "rank 0 not ended (running, hung or killed); last at step 39, activation broken" in text
    assert "rank 1 left no record and no rows" in text
    assert "rank 2 not selected" in text


def test_filters_choose_names_steps_and_attempts(show):
    text = show("--name", "layers.3,fl*,spoke", "--step", "0-10:10", "--attempt", "0")
    assert line(text, "flat").split()[1:3] == ["1", "1e+09"]
    assert ("layers.3.w" in text, "layers.30" in text) == (True, False)
    assert "no name matches 'spoke'; did you mean 'spike'?" in text


def test_a_terminal_without_unicode_gets_ascii(root, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    monkeypatch.setattr(sys, "stdout", stdout)
    assert main(["show", root, "--kind", "activation"]) == 0
    assert b"_______#________" in stdout.buffer.getvalue()


def test_a_run_with_no_rows_says_so(tmp_path, capsys):
    assert main(["show", str(create_folder(tmp_path).root)]) == 0
    assert "none captured" in capsys.readouterr().out
