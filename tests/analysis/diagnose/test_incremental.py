"""Diagnosing a long run again reads its new steps, and finds what a whole pass does."""

import shutil
from datetime import datetime, timezone

import numpy as np
import pytest

from distprobe import open_run
from distprobe.analysis import diagnose as diagnosing
from distprobe.analysis.diagnose import diagnose, incremental
from distprobe.analysis.reader import read_run
from distprobe.cli import main
from distprobe.format.attempts import RankRecord, write_rank
from distprobe.format.folder import open_folder
from tests.analysis.runs import row, statistics, write_run, write_shards

VALUES = np.linspace(-1, 2, 8)
# The ranks have just written their rows and records, however late the test runs.
NOW = datetime.fromtimestamp(4e9, timezone.utc)
HEALTHY = row(VALUES, kind="activation", time=NOW)
RUNNING = {"status": "running", "updated": NOW.timestamp(), "rows_written": 0}


def steps(numbers, rank=0, scale=None):
    own = {} if scale is None else statistics(VALUES * scale)
    return [HEALTHY | own | {"step": step, "rank": rank} for step in numbers]


def both(numbers):
    return steps(numbers, 0) + steps(numbers, 1)


def found(diagnosis):
    return [(each.rule, each.step, each.ranks) for each in diagnosis.findings]


@pytest.fixture(autouse=True)
def _short_history(monkeypatch):
    monkeypatch.setattr(incremental, "HISTORY_ROWS", 10)


@pytest.fixture(scope="module")
def diagnosed(tmp_path_factory):
    """A live run of two ranks and 400 healthy steps, which has had a whole pass."""
    root = tmp_path_factory.mktemp("long")
    write_run(root, both(range(400)), records={0: RUNNING, 1: RUNNING})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(incremental, "HISTORY_ROWS", 10)
        assert found(open_run(root).diagnose()) == []
    return root


@pytest.fixture
def folder(diagnosed, tmp_path):
    return open_folder(shutil.copytree(diagnosed, tmp_path / "run"))


@pytest.fixture
def first_steps(monkeypatch):
    """For each time that the rules have run, the first step that they could see."""
    seen, check = [], diagnosing._check

    def spy(run, thresholds):
        seen.append(run.sql("SELECT min(step) FROM summary")[0][0].as_py())
        return check(run, thresholds)

    monkeypatch.setattr(diagnosing, "_check", spy)
    return seen


def test_a_late_spike_and_nan_are_found_in_windows_and_kept(folder, first_steps):
    def look():
        return open_run(folder.root).diagnose()

    write_shards(folder, steps([400], 0) + steps([400], 1, scale=100) + both(range(401, 440)))
    assert found(look()) == [("spike", 400, (1,))]
    # Rank 1 is the first to write its NaN, and rank 0 turns out to have it too.
    write_shards(folder, steps([440], 1, scale=np.nan))
    assert found(look()) == [("non_finite", 440, (1,)), ("spike", 400, (1,))]
    write_shards(folder, steps([440], 0, scale=np.nan) + both(range(441, 480)))
    look()
    write_shards(folder, both([480]))
    last = look()
    assert found(last) == [("non_finite", 440, (0, 1)), ("spike", 400, (1,))]
    assert "the whole run was last checked at step 399" in last.notes[-1]
    assert first_steps == [368, 408, 408, 448]
    assert found(open_run(folder.root).diagnose(whole=True)) == found(last)
    assert first_steps[4] == 0


def test_a_rank_that_fails_while_the_other_runs_is_found_in_a_window(folder, first_steps, capsys):
    write_rank(folder, RankRecord(0, 1, status="failed", exception="ValueError: x", last_step=399))
    assert main(["diagnose", str(folder.root)]) == 1
    assert "rank 1 failed with ValueError: x" in capsys.readouterr().out
    assert first_steps == [368]


CHANGES = {
    "it grows by a quarter": lambda folder: write_shards(folder, both(range(400, 510))),
    "it restarts": lambda folder: write_shards(folder, [HEALTHY | {"attempt": 1, "step": 400}]),
    "it ends": lambda folder: [
        write_rank(folder, RankRecord(0, rank, status="finished")) for rank in (0, 1)
    ],
    "a shard goes": lambda folder: next(folder.rank_shards(0, 1).iterdir()).unlink(),
    "early rows come": lambda folder: write_shards(folder, [HEALTHY | {"name": "v", "step": 3}]),
    "a probe is added": lambda folder: write_shards(folder, [row(VALUES, step=400)]),
    "the record is damaged": lambda folder: [
        path.write_text("{}") for path in folder.root.glob(".diagnosed*")
    ],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_whole_pass_is_made_when(folder, first_steps, change):
    CHANGES[change](folder)
    diagnose(read_run(folder.root))
    assert 0 in first_steps


def test_a_whole_pass_can_be_left_for_another_call(folder, first_steps):
    write_shards(folder, both(range(400, 510)) + steps([510], scale=np.nan))
    run = read_run(folder.root)
    early = diagnose(run, whole=False)
    assert (found(early), early.provisional) == ([("non_finite", 510, (0,))], True)
    assert first_steps == [368]
    diagnose(run.fork(), whole=True)
    assert not diagnose(run, whole=False).provisional


def test_other_thresholds_do_not_get_the_kept_findings(folder):
    write_shards(folder, steps([400], scale=10) + steps([400], 1))
    run = open_run(folder.root)
    assert (len(run.diagnose().findings), len(run.diagnose({"spike.factor": 20}).findings)) == (
        1,
        0,
    )
