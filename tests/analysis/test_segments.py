"""A reader adds new steps to a long run's summary without writing all of it again."""

import errno
import os
import random
import shutil
import tempfile

import pandas as pd
import pyarrow.parquet as pq
import pytest

from distprobe import open_run
from distprobe.analysis import segments
from distprobe.analysis.reader import Scratch, read_run
from distprobe.analysis.summary import update_summary
from distprobe.cli import main
from distprobe.format.errors import DistprobeWarning
from tests.analysis.runs import row, write_run, write_shards


def steps(numbers, rank=0, **columns):
    return [row([step + rank], step=step, rank=rank, **columns) for step in numbers]


def means(path):
    rows = open_run(path).summary().to_pylist()
    return [(each["attempt"], each["step"], each["mean"]) for each in rows]


def alone(numbers):
    return [(0, step, step) for step in numbers]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A merged run of steps 0 to 39, in a world where 4 rows are many."""
    monkeypatch.setattr(segments, "SMALL_ROWS", 4)
    monkeypatch.setattr(segments, "LARGE_ROWS", 16)
    folder = write_run(tmp_path / "run", steps(range(40)))
    update_summary(folder)
    return folder


def test_readers_leave_a_long_summary_alone_and_a_merge_makes_one_file_of_it(folder, capsys):
    before = folder.summary.read_bytes()
    for step in range(40, 64, 3):
        write_shards(folder, steps(range(step, step + 3)))
        assert means(folder.root) == alone(range(step + 3))
        assert 1 <= len(list(folder.root.glob(".segments/*"))) <= 3
    assert folder.summary.read_bytes() == before
    assert main(["merge", str(folder.root)]) == 0
    assert pd.read_parquet(folder.summary)["mean"].tolist() == list(range(64))
    assert not list(folder.root.glob(".segments/*"))


@pytest.mark.parametrize("seed", [0, 1])
def test_rows_that_come_late_in_any_order_count_once(folder, seed):
    rng, held = random.Random(seed), {(0, step): [step] for step in range(40)}
    for rank in range(1, 9):
        attempt, first = rng.choice([0, 0, 1]), rng.randrange(50)
        chosen = range(first, first + rng.randrange(1, 12), rng.choice([1, 2]))
        write_shards(folder, steps(chosen, rank, attempt=attempt))
        for step in chosen:
            held.setdefault((attempt, step), []).append(step + rank)
        expected = [(*key, pytest.approx(sum(own) / len(own))) for key, own in sorted(held.items())]
        assert means(folder.root) == expected
    update_summary(folder)
    rows = pq.read_table(folder.summary).to_pylist()
    assert [(each["attempt"], each["step"], each["mean"]) for each in rows] == expected


def test_an_open_run_keeps_segments_that_a_merge_deletes(folder):
    write_shards(folder, steps([40]))
    run = open_run(folder.root)
    update_summary(folder)
    assert run.summary()["step"].to_pylist() == list(range(41))


def test_a_lost_segment_is_made_again_and_a_copy_keeps_steps_without_shards(folder, tmp_path):
    write_shards(folder, steps([40]))
    open_run(folder.root)
    shutil.rmtree(folder.root / ".segments")
    assert means(folder.root) == alone(range(41))
    write_shards(folder, steps([41]))
    open_run(folder.root)
    shutil.rmtree(folder.shards)
    copy = shutil.copytree(folder.root, tmp_path / "copy", copy_function=shutil.copyfile)
    assert means(copy) == alone(range(42))


def test_a_read_only_run_is_followed_in_one_scratch_folder(folder, monkeypatch):
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    scratch = Scratch()
    for step in (40, 41):
        (new,) = write_shards(folder, steps([step]))
        run = read_run(folder.root, scratch)
        assert run.sql("SELECT mean FROM summary")["mean"].to_pylist() == list(range(step + 1))
        # The next look can have this step only from the scratch folder.
        new.unlink()
    assert [pq.read_metadata(path).num_rows for path in scratch.path.rglob("*.parquet")] == [2]
    assert not (folder.root / ".segments").exists()


@pytest.fixture
def full_disks(folder, monkeypatch, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_shards(folder, steps([40]))
    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


BEHIND = "(No space left on device), so this is from the last one, which ends at step 39"


@pytest.mark.parametrize(
    "command", ["show RUN", "diagnose RUN", "query RUN FROM(summary)", "compare RUN RUN"]
)
def test_with_no_room_a_command_uses_the_last_summary_and_says_so(
    folder, full_disks, capsys, command
):
    words = [str(folder.root) if word == "RUN" else word for word in command.split()]
    assert main([word.replace("(summary)", " summary") for word in words]) == 0
    assert BEHIND in " ".join("".join(capsys.readouterr()).split())


def test_with_no_room_open_run_warns_and_with_no_summary_the_cause_is_named(
    folder, full_disks, capsys
):
    with pytest.warns(DistprobeWarning, match="ends at step 39"):
        assert means(folder.root) == alone(range(40))
    folder.summary.unlink()
    assert main(["show", str(folder.root)]) == 2
    assert "No space left on device; free some space" in capsys.readouterr().err
