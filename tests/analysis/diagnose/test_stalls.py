"""Hangs that gloo on one host cannot show, from dumps that are written by hand."""

import os
import time

import pytest

import distprobe
from distprobe.analysis.diagnose import rules
from distprobe.format.attempts import rank_path
from distprobe.format.stalls.dumps import dumps_path
from tests.analysis.timed import TORCH, dump, nccl, write_stalled

DONE = nccl(4, finished=True)
# On NCCL the host runs on past the collective that hangs, until it needs a value.
AHEAD = dump(collectives=[DONE, nccl(5), nccl(6, "broadcast", line=31)], step=3)
LOADING = dump(f"{TORCH}/utils/data/dataloader.py:1 in _get_data", line=20, collectives=[DONE])


@pytest.fixture(autouse=True)
def _only_this_rule(monkeypatch):
    monkeypatch.setattr("distprobe.analysis.diagnose.RULES", (rules.MISSING_RANK,))


def findings(folder):
    diagnosis = distprobe.open_run(folder.root).diagnose()
    assert diagnosis.failed == ()
    return [(each.severity, each.step, each.ranks, each.message) for each in diagnosis.findings]


def test_ranks_whose_hosts_ran_on_are_known_to_wait_by_their_collectives(tmp_path):
    message = (
        "rank 2 never arrived at all_reduce at train.py:30 in main; "
        "it is in its data loader, at train.py:20 in main"
    )
    assert findings(write_stalled(tmp_path, [AHEAD, AHEAD, LOADING])) == [
        ("error", 2, (2,), message)
    ]


@pytest.mark.parametrize(("novelty", "ranks"), [("size", (0,)), ("", (0, 1))])
def test_of_two_ranks_the_one_whose_size_changed_is_blamed_or_else_both(tmp_path, novelty, ranks):
    odd = dump(collectives=[DONE, nccl(5, size=3, novelty=novelty)])
    ((*_, blamed, message),) = findings(write_stalled(tmp_path, [odd, dump(collectives=[nccl(5)])]))
    assert blamed == ranks and "Float[3]" in message and "Float[8]" in message


def test_no_rank_is_blamed_if_all_wait_in_one_collective_whose_sizes_may_differ(tmp_path):
    dumps = [dump(collectives=[nccl(5, "all_to_all", size)]) for size in (3, 8, 8)]
    ((severity, _, ranks, message),) = findings(write_stalled(tmp_path, dumps))
    assert (severity, ranks) == ("warning", ()) and message.startswith("every rank waits")


def test_a_pipelines_stuck_stage_is_told_from_those_in_a_receive(tmp_path):
    receiving = dump(f"{TORCH}/distributed/pipelining/schedules.py:1 in _wait_batch_p2p")
    stuck = dump("/job/model.py:7 in forward", phase="forward", module="layers.9")
    ((*_, ranks, message),) = findings(write_stalled(tmp_path, [receiving, stuck, receiving]))
    assert ranks == (1,) and message.endswith("forward pass of layers.9, at model.py:7 in forward")


@pytest.mark.parametrize(("silence", "blamed"), [(50, []), (100, [(1,)])])
def test_a_rank_on_another_host_with_no_dump_is_dead_once_it_misses_a_write(
    tmp_path, silence, blamed
):
    folder = write_stalled(tmp_path, [AHEAD, None, AHEAD])
    os.utime(rank_path(folder, 0, 1), (time.time() - silence,) * 2)
    assert [each[2] for each in findings(folder)] == blamed


@pytest.mark.parametrize(("idle", "blamed"), [(100.0, []), (700.0, [(0,)])])
@pytest.mark.parametrize(
    "fields",
    [
        {"moving": True},
        {"stack": ["/job/train.py:5 in run_validation"]},
        {"stack": [f"{TORCH}/_dynamo/convert_frame.py:1 in _compile"], "phase": "forward"},
    ],
    ids=["busy", "evaluating", "compiling"],
)
def test_long_work_of_one_rank_is_a_hang_only_in_the_end(tmp_path, fields, idle, blamed):
    folder = write_stalled(tmp_path, [dump(idle_seconds=idle, **fields), AHEAD])
    assert [each[2] for each in findings(folder)] == blamed


def test_a_healthy_job_that_sigterm_stops_has_no_finding(tmp_path):
    stop = {"reason": "terminated", "idle_seconds": 0.5}
    dumps = [dump(**stop), dump(collectives=[nccl(5)], **stop)]
    assert findings(write_stalled(tmp_path, dumps, "terminated")) == []


def test_a_rank_that_finished_early_is_named_while_the_others_wait(tmp_path):
    folder = write_stalled(tmp_path, [AHEAD, None], records={1: {"status": "finished"}})
    ((*_, ranks, message),) = findings(folder)
    assert ranks == (1,) and "ended before the others" in message


def test_a_single_rank_can_stall_but_a_notebook_between_cells_does_not(tmp_path):
    ((severity, *_, message),) = findings(write_stalled(tmp_path / "a", [LOADING]))
    assert severity == "error" and message.startswith("rank 0 stopped making progress")
    idle = dump(stack=["/env/lib/python3.12/site-packages/ipykernel/kernelapp.py:1 in start"])
    assert findings(write_stalled(tmp_path / "b", [idle])) == []


@pytest.mark.parametrize(
    "text", ["", "[{", "7", '[{"reason": 3}]', '[{"collectives": [{"line": []}]}]']
)
def test_a_damaged_dump_counts_as_none(tmp_path, text):
    folder = write_stalled(tmp_path, [AHEAD, LOADING])
    dumps_path(folder, 0, 1).write_text(text)
    assert findings(folder) == []
