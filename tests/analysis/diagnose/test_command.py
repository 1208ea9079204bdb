"""`distprobe diagnose` as it is typed."""

import _thread
import json
import shlex
import signal
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import distprobe
from distprobe.analysis.diagnose.rules import RULES
from distprobe.cli import main
from distprobe.format.folder import create_folder
from tests.analysis.runs import row, write_run
from tests.cli.test_report import words
from tests.probe.jobs import Toy, attach, batch, train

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
    run = outputs(tmp_path, np.nan)
    assert main(["diagnose", run, "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert list(printed) == ["findings", "skipped", "notes"]
    (found,) = distprobe.open_run(run).diagnose().findings
    assert found.evidence and found.causes
    assert printed["findings"] == [
        {
            **{"rule": "non_finite", "severity": "error", "step": 6, "ranks": [1]},
            **{"kind": "activation", "name": "block", "slot": "", "attempt": 0},
            "message": "first NaN in the output of block on rank 1",
            **{"evidence": list(found.evidence), "causes": list(found.causes)},
            **{"consequences": [], "query": found.query, "capture": found.capture},
            "statistic": None,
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
    printed = capsys.readouterr().out
    assert "the run has no rows yet" in printed and "no findings" not in printed


def two_steps(run_dir, **keys):
    """Its backward passes start from no scalar, so it has no loss to record either."""
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with attach(model, optimizer, run_dir, "grads", **keys):
        for step in range(2):
            model(batch(step)).backward(torch.ones(4, 8, 1))
            optimizer.step()


def test_a_flight_that_wrote_only_its_losses_says_so(tmp_path):
    model = Toy()
    with attach(model, None, tmp_path, "grads", flight=5):
        train(model, torch.optim.SGD(model.parameters(), lr=0.1))
    diagnosis = distprobe.open_run(tmp_path).diagnose()
    assert diagnosis.ok and "the flight recorder saw no NaN" in diagnosis.notes[0]


@pytest.mark.filterwarnings("ignore::distprobe.DistprobeWarning")
@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"steps": 50}, "steps=50 selects none of the steps that ran, 0-1"),
        ({"flight": 5}, "the flight recorder saw no NaN, Inf or spike, and so wrote no step"),
    ],
)
def test_a_finished_run_with_no_rows_exits_2_and_says_why(tmp_path, capsys, keys, why):
    two_steps(tmp_path, **keys)
    assert main(["diagnose", str(tmp_path)]) == 2
    printed = capsys.readouterr().out
    assert why in printed and "no findings" not in printed
    assert main(["diagnose", str(tmp_path), "--json"]) == 2
    assert json.loads(capsys.readouterr().out)["nothing_captured"] == why
    assert not distprobe.open_run(tmp_path).diagnose().ok


@pytest.mark.parametrize("steps", [0, 2])
def test_the_finding_of_a_crash_quotes_the_exception_and_its_line(tmp_path, steps):
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ValueError) as raised, attach(model, optimizer, tmp_path, "grads"):
        train(model, optimizer, steps)
        raise ValueError("batch 7 is empty\nsecond line")
    diagnosis = distprobe.open_run(tmp_path).diagnose()
    (finding,) = diagnosis.findings
    assert finding.message.startswith("rank 0 failed with ValueError: batch 7 is empty")
    assert f"raised it at {__file__}:{raised.tb.tb_lineno}," in finding.evidence[0]
    why = "the job failed before its first step: ValueError: batch 7 is empty"
    assert diagnosis.nothing_captured == (None if steps else why)


def break_rule(monkeypatch, name, find):
    rules = [replace(rule, find=find) if rule.name == name else rule for rule in RULES]
    monkeypatch.setattr("distprobe.analysis.diagnose.RULES", rules)


def test_a_rule_that_fails_is_named_and_the_later_rules_still_run(tmp_path, monkeypatch, capsys):
    break_rule(monkeypatch, "wrong_result", lambda context, limits: limits["absent"])
    assert main(["diagnose", outputs(tmp_path, np.nan), "--json"]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert [finding["rule"] for finding in printed["findings"]] == ["non_finite"]
    errors = {each["rule"]: each["error"] for each in printed["skipped"] if "error" in each}
    assert errors == {"wrong_result": "KeyError: 'absent'"}


def test_a_run_is_not_called_sound_if_a_rule_failed(tmp_path, monkeypatch, capsys):
    break_rule(monkeypatch, "spike", lambda context, _: context.run.sql("SELECT error('no room')"))
    run = outputs(tmp_path, 1)
    assert main(["diagnose", run]) == 2
    first, second, *_ = capsys.readouterr().out.splitlines()
    assert first == "incomplete: 1 rule could not run; the others found 0 errors, 0 warnings"
    assert second.split()[:2] == ["failed", "spike:"] and second.endswith("no room")
    assert not distprobe.open_run(run).diagnose().ok
    assert main(["report", run]) == 0
    assert "the rule spike could not run" in capsys.readouterr().out
    shown = words(Path(run, "report.html"), "findings")
    assert "The rule spike could not run" in shown and "No findings" not in shown


def test_ctrl_c_in_a_query_ends_the_diagnosis_and_is_no_failure_of_a_rule(tmp_path, monkeypatch):
    def interrupted(context, limits):
        threading.Timer(0.5, _thread.interrupt_main).start()
        return context.run.sql("SELECT sum(hash(range)) FROM range(100_000_000_000)")

    break_rule(monkeypatch, "wrong_result", interrupted)
    # A shell starts its background jobs with SIGINT ignored.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main(["diagnose", outputs(tmp_path, 1)]) == 130
    finally:
        signal.signal(signal.SIGINT, usual)
