"""`distprobe compare`: its exit status, its text and its JSON."""

import json

import numpy as np
import pytest

from distprobe.cli import main
from tests.analysis.runs import row, write_run

X = np.random.default_rng(0).normal(size=(6, 5))


def rows(wrong_from=9, **columns):
    return [
        row(X * (1 + (step >= wrong_from and seq > 0)), step=step, name=name, seq=seq, **columns)
        for step in range(3)
        for seq, name in enumerate(["head", "[bold]body\x1b"])
    ]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    write_run(root / "a", rows())
    write_run(root / "b", rows(wrong_from=1))
    write_run(root / "twice", rows() + rows(wrong_from=2, attempt=1))
    return root


@pytest.fixture
def compare(runs, monkeypatch, capsys):
    monkeypatch.chdir(runs)

    def compare(*args):
        status = main(["compare", *args])
        out, err = capsys.readouterr()
        return status, out + err

    return compare


def test_json_has_the_verdict_the_first_tensor_and_every_step(compare):
    status, text = compare("a", "b", "--json")
    found = json.loads(text, parse_constant=pytest.fail)
    assert (status, found["verdict"]) == (1, "diverged")
    assert found["first"].items() >= {"step": 1, "kind": "grad", "distance": 0.5}.items()
    assert [entry["distance"] for entry in found["tensors"]] == [0, 0, 0, 0.5, 0, 0.5]
    status, text = compare("a", "a", "--json")
    assert (status, json.loads(text)["verdict"], json.loads(text)["first"]) == (
        0,
        "identical",
        None,
    )


def test_the_text_names_the_place_and_keeps_names_as_text(compare):
    status, text = compare("a", "b")
    assert status == 1
    assert "step 1, grad of [bold]body\\x1b" in text
    assert "B's is 2 times A's" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    "flags", [("--tolerance", "0.6"), ("--step", "0"), ("--exclude", "*body*", "--all")]
)
def test_flags_narrow_what_counts(compare, flags):
    assert compare("a", "b", *flags)[0] == 0


def test_attempts_of_one_run_are_compared(compare):
    assert json.loads(compare("twice", "--json")[1])["first"]["step"] == 2
    assert compare("twice", "a")[0] == 1
    assert compare("twice", "a", "--attempts", "0", "0")[0] == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["a"], "no second attempt"),
        (["a", "nowhere"], "nowhere does not exist"),
        (["a", "b", "--attempts", "0", "3"], "no rows of attempt 3; it has 0"),
        (["a", "b", "--tolerance", "-1"], "expected a relative distance"),
        (["a", "b", "--tolerance", "nan"], "expected a relative distance"),
        (["a", "b", "--map", "head"], "write OLD=NEW"),
        (["a", "b", "--map", "heda=x"], "did you mean 'head'?"),
        (["a", "b", "--map", "re:(=x"], "cannot map"),
        (["a", "b", "--exclude", "tail"], "matches no name"),
        (["a", "b", "--exclude", "*"], "no tensor in common"),
        (["a", "b", "--step", "7"], "no step in common"),
        (["a", "b", "--output", "out"], "no directions in common"),
    ],
)
def test_bad_input_is_one_message_and_status_2(compare, args, message):
    status, text = compare(*args)
    assert (status, len(text.splitlines())) == (2, 1)
    assert message in text
