"""Edge cases of the rules, on runs written from NumPy."""

import datetime
import os
import socket
import time

import numpy as np
import pytest

import distprobe
from distprobe.analysis.diagnose import fold
from tests.analysis.runs import row, write_run

VALUES = np.linspace(-1, 1, 16)
MASK = np.where(VALUES > 0, -np.inf, 0)


def found(path, rows, **keys):
    write_run(path / "run", rows, **keys)
    diagnosis = distprobe.open_run(path / "run").diagnose()
    assert diagnosis.failed == ()
    findings = diagnosis.findings
    return [(each.rule, each.severity, each.step, each.ranks, each.name) for each in findings]


def step(number, *, mask=VALUES, output=VALUES, grad=VALUES, rank=0, **columns):
    place = {"step": number, "rank": rank, **columns}
    return [
        row(mask, kind="activation", name="scores", seq=0, **place),
        row(VALUES + number / 100, kind="activation", name="softmax", seq=1, **place),
        row(output, kind="activation", name="head", seq=2, **place),
        row(grad, kind="grad", name="head.weight", seq=3, **place),
    ]


def test_a_mask_is_not_blamed_for_a_nan_in_the_very_first_step(tmp_path):
    rows = step(0, mask=MASK, output=VALUES * np.nan, grad=VALUES * np.nan)
    assert found(tmp_path, rows) == [("non_finite", "error", 0, (0,), "head")]


def test_a_new_inf_is_blamed_for_the_nan_that_follows_it(tmp_path):
    rows = step(0) + step(1, mask=MASK, grad=VALUES * np.nan)
    assert found(tmp_path, rows) == [("non_finite", "error", 1, (0,), "scores")]


def test_an_inf_that_does_no_harm_is_a_warning(tmp_path):
    rows = step(0) + step(1, mask=MASK) + step(2)
    assert found(tmp_path, rows) == [("non_finite", "warning", 1, (0,), "scores")]


def test_a_scaler_excuses_gradients_but_not_outputs(tmp_path):
    rows = step(0, grad=MASK, loss_scale=1024.0) + step(1, loss_scale=512.0)
    rows += step(2, output=VALUES * np.nan, grad=MASK, loss_scale=512.0)
    assert found(tmp_path, rows) == [("non_finite", "error", 2, (0,), "head")]


def test_a_nan_in_one_replica_is_not_outvoted(tmp_path):
    place = {"kind": "param", "layout": "global", "shard": 0, "n_shards": 1, "n_replicas": 3}
    rows = [row(VALUES * (np.nan if rank == 1 else 1), rank=rank, **place) for rank in range(3)]
    assert found(tmp_path, rows) == [("non_finite", "error", 0, (1,), "w")]


def test_a_step_that_was_run_again_is_read_from_its_latest_attempt(tmp_path):
    rows = step(0) + step(1, output=VALUES * np.nan) + step(1, attempt=1) + step(2, attempt=1)
    assert found(tmp_path, rows) == []


@pytest.mark.parametrize("size", [0, 1e-320, 1e300])
def test_extreme_values_break_no_rule(tmp_path, size):
    kinds = ("input", "activation", "logged", "local_grad", "grad", "param", "update")
    rows = [
        row(VALUES * (size if n == 6 else 1 + n / 50), kind=kind, name="loss", step=n, rank=rank,
            dtype="float64", lr=0.1, eps=1e-8, dp_rank=rank, dp_size=3)
        for kind in kinds for n in range(8) for rank in range(3)
    ]  # fmt: skip
    assert "spike" in [rule for rule, *_ in found(tmp_path, rows)]


def stopped(ages, last_seqs):
    """Three steps a second apart, the last of which each rank left at its own tensor."""
    rows = []
    for rank, last_seq in enumerate(last_seqs):
        for number in range(3):
            when = datetime.datetime.fromtimestamp(ages - 2 + number, datetime.timezone.utc)
            own = step(number, rank=rank, time=when, output=VALUES * (1 + rank / 100))
            rows += own[: last_seq + 1] if number == 2 else own
    return rows


def records(*statuses, **fields):
    here = {"host": socket.gethostname(), "pid": os.getpid(), "updated": time.time(), **fields}
    return {
        rank: {"status": status, "last_step": 1, **here} for rank, status in enumerate(statuses)
    }


@pytest.mark.parametrize("status", ["running", "terminated"])
def test_ranks_that_are_merely_out_of_step_are_not_missing(tmp_path, status):
    ranks = records(status, status, status)
    assert found(tmp_path, stopped(ranks[0]["updated"], [2, 0, 1]), records=ranks) == []


@pytest.mark.parametrize(("status", "severity"), [("running", "warning"), ("terminated", "error")])
def test_the_rank_that_the_others_have_long_waited_for_is_named(tmp_path, status, severity):
    rows, ranks = stopped(time.time() - 100, [2, 0, 2]), records(status, status, status)
    assert found(tmp_path, rows, records=ranks) == [("missing_rank", severity, 2, (1,), "scores")]


def test_a_rank_on_another_host_is_dead_once_it_has_long_been_silent(tmp_path):
    ranks = records("running", "running", host="elsewhere")
    ranks[1]["updated"] -= 1000
    rows = stopped(time.time(), [2, 1])
    assert found(tmp_path, rows, records=ranks) == [("missing_rank", "error", 2, (1,), "softmax")]


@pytest.mark.parametrize(
    ("other", "blamed"),
    [
        ({"status": "failed", "updated": 1}, 0),
        ({"status": "failed", "updated": -1}, 1),
        ({"status": "terminated", "updated": 1}, 0),
        ({"status": "running", "updated": -1000}, 1),
    ],
)
def test_an_aborted_rank_is_blamed_unless_another_failed_first_or_was_killed(
    tmp_path, other, blamed
):
    ranks = records("running", "running", host="elsewhere")
    ranks[0]["aborted"] = True
    ranks[1] |= other | {"updated": ranks[1]["updated"] + other["updated"]}
    (only,) = found(tmp_path, stopped(time.time(), [2, 2]), records=ranks)
    assert (*only[:2], only[3]) == ("missing_rank", "error", (blamed,))


@pytest.mark.parametrize("record", [None, {"status": "running"}])
def test_a_rank_that_the_filter_left_out_is_never_missing(tmp_path, record):
    assert found(tmp_path, step(0), world_size=2, ranks="0", records={1: record}) == []


def test_a_selected_rank_that_left_no_trace_is_missing(tmp_path):
    (only,) = found(tmp_path, step(0), world_size=2, records={1: None})
    assert (only[0], only[3]) == ("missing_rank", (1,))


def test_an_error_is_never_hidden_under_a_warning_or_under_a_later_fault():
    def made(rule, severity, step):
        return distprobe.Finding(rule, severity, step, (), None, None, "")

    growth, dead = made("growth", "warning", 1), made("no_gradient", "error", 2)
    nan, spike = made("non_finite", "error", 5), made("spike", "warning", 6)
    folded = fold([spike, growth, nan, dead])
    assert [(f.rule, f.consequences) for f in folded] == [
        ("no_gradient", ()),
        ("non_finite", (spike,)),
        ("growth", ()),
    ]
