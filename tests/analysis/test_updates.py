"""Merging again, in batches, on several ranks, at once, and when killed."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

from distprobe import open_run
from distprobe.analysis import batches, ledger
from distprobe.analysis.summary import update_summary
from tests.analysis.runs import row, sharded, write_run, write_shards


def steps(*numbers, **columns):
    rows = []
    for step in numbers:
        values = np.random.default_rng(step).normal(size=6)
        rows += sharded(values, [2], step=step, **columns)
        rows += [
            row(values + rank, step=step, rank=rank, kind="activation", **columns)
            for rank in (0, 1)
        ]
    return rows


def read(folder):
    return pq.read_table(folder.summary).to_pylist()


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """The summary of steps 0 to 3, merged in one go."""
    folder = write_run(tmp_path_factory.mktemp("whole"), steps(0, 1, 2, 3))
    update_summary(folder)
    return read(folder)


@pytest.fixture
def merged_batches(monkeypatch):
    """The steps that this process has merged, and the files that it read for them."""
    done, summarise = [], batches._summarise

    def spy(work, batch, *among):
        done.append((batch.first_step, batch.last_step, sum(f.holds(*batch) for f in work.files)))
        return summarise(work, batch, *among)

    monkeypatch.setattr(batches, "_summarise", spy)
    return done


def test_merging_again_reads_only_the_new_steps(tmp_path, expected, merged_batches):
    folder = write_run(tmp_path, steps(0, 1))
    update_summary(folder)
    stamp = folder.summary.stat().st_mtime_ns
    update_summary(folder)
    assert folder.summary.stat().st_mtime_ns == stamp
    write_shards(folder, steps(2, 3))
    update_summary(folder)
    assert merged_batches == [(0, 1, 2), (2, 3, 2)]
    assert read(folder) == expected


def test_late_rows_of_an_old_step_complete_it(tmp_path, expected):
    late = [each for each in steps(1) if each["rank"] == 1]
    folder = write_run(tmp_path, [each for each in steps(0, 1, 2, 3) if each not in late])
    assert open_run(tmp_path).summary(complete=False)["step"].to_pylist() == [1]
    write_shards(folder, late)
    update_summary(folder)
    assert read(folder) == expected


def test_small_batches_give_the_same_summary(tmp_path, expected, monkeypatch, merged_batches):
    monkeypatch.setattr(ledger, "BATCH_ROWS", 8)
    folder = write_run(tmp_path, steps(0, 1, 2, 3))
    update_summary(folder)
    assert sorted(merged_batches) == [(0, 1, 2), (2, 3, 2)]
    assert read(folder) == expected


def test_batches_that_are_merged_at_once_stay_in_order(tmp_path, expected, monkeypatch):
    def first_is_last(connection, script, fetch=batches.fetch):
        if "BETWEEN 0 AND 0" in script:
            assert others_done.wait(60)
        table = fetch(connection, script)
        if "BETWEEN 2 AND 2" in script:
            others_done.set()
        return table

    others_done = threading.Event()
    monkeypatch.setattr(ledger, "BATCH_ROWS", 1)
    monkeypatch.setattr(batches, "n_threads", lambda: 2)
    monkeypatch.setattr(batches, "fetch", first_is_last)
    folder = write_run(tmp_path, steps(0, 1, 2, 3))
    update_summary(folder)
    assert read(folder) == expected


def test_a_batch_that_runs_out_of_memory_is_halved(tmp_path, expected, monkeypatch):
    def short_of_memory(connection, script, fetch=batches.fetch):
        if "BETWEEN 0 AND 3" in script:
            raise duckdb.OutOfMemoryException
        return fetch(connection, script)

    monkeypatch.setattr(batches, "fetch", short_of_memory)
    folder = write_run(tmp_path, steps(0, 1, 2, 3))
    update_summary(folder)
    assert read(folder) == expected


def test_ranks_split_the_steps_with_the_same_result(tmp_path, expected, merged_batches):
    folder = write_run(tmp_path, steps(0, 1, 2, 3))
    update_summary(folder, rank=1, world_size=2)
    assert (merged_batches, folder.summary.exists()) == ([(2, 3, 2)], False)
    update_summary(folder, rank=0, world_size=2)
    assert merged_batches == [(2, 3, 2), (0, 1, 2)]
    assert read(folder) == expected
    assert not (tmp_path / ".merging").exists()


def test_rank_0_does_the_share_of_a_rank_that_never_came_or_saw_other_files(tmp_path, expected):
    late = steps(3)[-1:]
    folder = write_run(tmp_path, steps(0, 1, 2, 3)[:-1])
    update_summary(folder, rank=1, world_size=2)
    write_shards(folder, late)
    update_summary(folder, rank=0, world_size=2)
    assert read(folder) == expected


def test_merges_at_once_and_during_capture_do_no_harm(tmp_path, expected):
    folder = write_run(tmp_path, steps(0))

    def capture_and_read(step):
        write_shards(folder, steps(step))
        return open_run(tmp_path).summary(step=0).to_pylist()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(capture_and_read, (1, 2, 3))) == [expected[:2]] * 3
    update_summary(folder)
    assert read(folder) == expected


def test_an_open_run_stays_as_it_was_when_a_later_merge_replaces_its_summary(tmp_path, expected):
    folder = write_run(tmp_path, steps(0, 1))
    merging, reading = open_run(tmp_path), open_run(tmp_path)
    write_shards(folder, steps(2, 3))
    assert open_run(tmp_path).summary().to_pylist() == expected
    assert merging.summary().to_pylist() == reading.summary().to_pylist() == expected[:4]


KILLED = """
import os, signal, sys
from distprobe.cli import main
renames = iter(range(int(sys.argv[2]), -1, -1))
def die(event, _):
    if event == "os.rename" and next(renames) == 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.dont_write_bytecode = True
sys.addaudithook(die)
main(["merge", sys.argv[1]])
"""


@pytest.mark.parametrize("renames", [0, 1])
def test_after_kill_9_a_whole_summary_stands_and_the_next_merge_finishes(
    tmp_path, expected, renames
):
    folder = write_run(tmp_path, steps(0, 1))
    update_summary(folder)
    write_shards(folder, steps(2, 3))
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path, str(renames)])
    assert killed.returncode == -signal.SIGKILL
    assert read(folder) == (expected if renames else expected[:4])
    update_summary(folder)
    assert read(folder) == expected


@pytest.mark.parametrize("name", ["summary.parquet", ".merged.json"])
def test_a_damaged_summary_or_ledger_is_made_again(tmp_path, expected, name):
    folder = write_run(tmp_path, steps(0, 1, 2, 3))
    update_summary(folder)
    os.truncate(tmp_path / name, 100)
    update_summary(folder)
    assert read(folder) == expected


def test_steps_outlive_their_shards(tmp_path, expected):
    folder = write_run(tmp_path, steps(0, 1))
    update_summary(folder)
    shutil.rmtree(folder.shards)
    (tmp_path / ".merged.json").unlink()
    run = open_run(tmp_path)
    assert (run.summary().to_pylist(), len(run.shards())) == (expected[:4], 0)
    write_shards(folder, steps(2, 3))
    update_summary(folder)
    assert read(folder) == expected


def test_removing_one_ranks_shards_marks_its_steps_incomplete(tmp_path):
    folder = write_run(tmp_path, steps(0))
    update_summary(folder)
    shutil.rmtree(folder.rank_shards(0, 1))
    assert open_run(tmp_path).summary()["complete"].to_pylist() == [False, False]
