"""Which ranks owe rows, and how far each got."""

import json

import pytest

from distprobe import open_run
from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.folder import create_folder
from tests.analysis.runs import row, write_run


def activations(*held):
    """Rows for (rank, step, name), in order of execution."""
    return [
        row([1.0], kind="activation", rank=rank, step=step, name=name, seq=seq)
        for seq, (rank, step, name) in enumerate(held)
    ]


def incomplete(path):
    return [(r["step"], r["name"]) for r in open_run(path).summary(complete=False).to_pylist()]


# Rank 1's expert is idle in step 0, and rank 1 gets no further than `a` in step 1.
HUNG = activations(
    *((0, step, name) for step in (0, 1) for name in ("a", "expert", "b")),
    *((1, 0, "a"), (1, 0, "b"), (1, 1, "a")),
)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({}, []),
        ({"status": "running", "last_step": 5}, [(1, "expert"), (1, "b")]),
        ({"status": "failed", "last_step": 0}, [(1, "expert"), (1, "b")]),
        ({"status": "terminated", "last_step": 1}, []),
        ({"rows_dropped": 1}, [(0, "expert"), (1, "expert"), (1, "b")]),
        ({"rows_written": 4}, [(0, "expert"), (1, "expert"), (1, "b")]),
    ],
)
def test_a_local_row_is_missing_only_if_its_rank_may_have_made_it(tmp_path, record, expected):
    write_run(tmp_path, HUNG, records={1: record})
    assert incomplete(tmp_path) == expected


def test_rows_become_complete_when_their_rank_finishes_with_no_new_file(tmp_path):
    folder = write_run(tmp_path, HUNG, records={1: {"status": "running"}})
    assert incomplete(tmp_path)
    write_rank(folder, RankRecord(0, 1, status="finished", rows_written=3))
    assert not incomplete(tmp_path)


def test_a_rank_that_the_filter_left_out_is_never_missing(tmp_path):
    write_run(
        tmp_path,
        activations((0, 0, "a")),
        world_size=3,
        ranks="0",
        records={1: None, 2: {"status": "running"}},
    )
    assert not incomplete(tmp_path)
    assert open_run(tmp_path).coverage()["status"].to_pylist() == [
        "finished",
        "unselected",
        "running",
    ]


def test_a_rank_that_one_probe_left_out_owes_only_the_others(tmp_path):
    plan = {
        "activations": {"kind": "activation", "ranks": "0"},
        "inputs": {"kind": "input", "ranks": "all"},
    }
    rows = [*activations((0, 0, "a")), row([1.0], kind="input", name="model")]
    write_run(tmp_path, rows, world_size=2, records={0: {"plan": plan}, 1: None})
    assert incomplete(tmp_path) == [(0, "model")]
    assert open_run(tmp_path).coverage()["status"][1].as_py() == "missing"


def test_a_hung_rank_owes_nothing_to_another_pipeline_stage(tmp_path):
    rows = [row([1.0], name="first"), row([1.0], name="second", rank=1, first_rank=1)]
    write_run(tmp_path, rows, records={1: {"status": "running"}})
    assert not incomplete(tmp_path)


def test_coverage_gives_each_unfinished_ranks_last_step_and_tensor(tmp_path):
    write_run(
        tmp_path, HUNG, records={rank: {"status": "running", "last_step": 0} for rank in (0, 1)}
    )
    ranks = open_run(tmp_path).coverage().select(["rank", "last_step", "last_kind", "last_name"])
    reached = [tuple(rank.values()) for rank in ranks.to_pylist()]
    assert reached == [(0, 1, "activation", "b"), (1, 1, "activation", "a")]


@pytest.mark.parametrize(
    "wrong", [{"rank": "1"}, {"rows_written": None}, {"plan": []}, {"last_step": "x"}]
)
def test_a_record_with_a_value_of_the_wrong_type_counts_as_damaged(tmp_path, wrong):
    write_run(tmp_path, activations((0, 0, "a"), (1, 0, "a")))
    path = tmp_path / "attempts/0000/rank-00001.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | wrong))
    assert open_run(tmp_path).coverage()["status"].to_pylist() == ["finished", "running"]


def test_a_steered_rank_owes_rows_only_from_the_switch_on(tmp_path):
    plan = {"activations": {"kind": "activation", "ranks": "all"}}
    steered = {"status": "running", "plan": plan, "earlier_plans": [{"until": 1, "plan": {}}]}
    rows = activations((0, 0, "a"), (0, 1, "a"))
    write_run(tmp_path, rows, world_size=2, ranks="0", records={0: {"plan": plan}, 1: steered})
    assert incomplete(tmp_path) == [(1, "a")]


def test_under_a_flight_recorder_no_rank_owes_a_probes_rows(tmp_path):
    record = {"status": "running", "plan": {"activations": {"kind": "activation", "ranks": "all"}}}
    write_attempt(create_folder(tmp_path), AttemptRecord(0, 2, flight_recorder=True))
    write_run(tmp_path, activations((0, 0, "a")), world_size=2, records={0: record, 1: record})
    assert not incomplete(tmp_path)


def test_a_rank_that_hung_between_micro_batches_leaves_the_tensor_incomplete(tmp_path):
    rows = [row([1.0], rank=rank, call=call) for rank, call in ((0, 0), (0, 1), (1, 0))]
    write_run(tmp_path, rows, records={1: {"status": "running"}})
    assert incomplete(tmp_path) == [(0, "w")]
