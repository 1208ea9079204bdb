"""`distprobe diagnose` as it is typed."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest

from distprobe.analysis.diagnose import THRESHOLDS
from distprobe.analysis.diagnose.rules import RULES
from distprobe.cli import main
from distprobe.format.folder import create_folder
from tests.analysis.runs import row, write_run

VALUES = np.linspace(-1, 1, 16)


def outputs(path, factor, name="block"):
    rows = [
        row(VALUES * (factor if (step, rank) == (6, 1) else 1 + rank / 10), **place)
        for step in range(8)
        for rank in range(2)
        for place in [{"kind": "activation", "name": name, "step": step, "rank": rank}]
    ]
    return str(write_run(path, rows).root)


def test_json_has_exactly_the_documented_keys_and_an_error_exits_1(tmp_path, capsys):
    assert main(["diagnose", outputs(tmp_path, np.nan), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert list(printed) == ["findings", "skipped"]
    assert printed["findings"] == [
        {
            **{"rule": "non_finite", "severity": "error", "step": 6, "ranks": [1]},
            **{"kind": "activation", "name": "block"},
            "message": "first NaN in the output of block on rank 1",
        }
    ]
    assert {"rule": "replayed_data", "needs": "inputs"} in printed["skipped"]


def test_a_warning_exits_0_and_a_threshold_silences_it(tmp_path, capsys):
    run = outputs(tmp_path, 10)
    assert main(["diagnose", run]) == 0
    assert capsys.readouterr().out.startswith("warning spike at step 6: the output of block jumps")
    assert main(["diagnose", run, "--set", "spike.factor=20"]) == 0
    assert capsys.readouterr().out.startswith("no findings")


@pytest.mark.parametrize(
    ("setting", "remedy"),
    [
        ("spike.factr=3", "did you mean 'spike.factor'?"),
        ("spike.factor", "has no value"),
        *((f"spike.factor={value}", "a positive number") for value in ("x", "nan", "0", "inf")),
    ],
)
def test_a_bad_threshold_is_refused_with_a_remedy(tmp_path, capsys, setting, remedy):
    assert main(["diagnose", str(tmp_path), "--set", setting]) == 2
    assert remedy in capsys.readouterr().err


def test_odd_names_and_paths_stay_text_in_the_printed_command(tmp_path, capsys):
    name = """it's "[red]$x`y`" é"""
    main(["diagnose", outputs(tmp_path / "a b's", 10, name)])
    printed = capsys.readouterr().out
    assert name in printed.splitlines()[0]
    (look,) = [line for line in printed.splitlines() if line.startswith("  look")]
    assert main([*shlex.split(look)[2:], "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)) == 8


def test_a_run_with_no_rows_says_so(tmp_path, capsys):
    assert main(["diagnose", str(create_folder(tmp_path).root)]) == 0
    assert "the run has no rows yet" in capsys.readouterr().out


def test_the_manual_has_every_rule_and_every_threshold_with_its_default():
    manual = (Path(__file__).parents[3] / "docs" / "diagnose.md").read_text(encoding="utf-8")
    wanted = [f"`{rule.name}`" for rule in RULES]
    wanted += [f"`{key}` | {value:g} |" for key, value in THRESHOLDS.items()]
    assert [text for text in wanted if text not in manual] == []
