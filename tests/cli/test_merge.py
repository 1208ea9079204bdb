"""`distprobe merge` on sound, damaged and scattered runs."""

import os
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distprobe import open_run
from distprobe.cli import main
from distprobe.format.schema import SHARDS
from distprobe.format.version import VERSION_KEY, footer
from tests.analysis.runs import row, sharded, statistics, write_run

VALUES = np.arange(6.0)
ROWS = [*sharded(VALUES, [2]), *(row([1.0], rank=rank, kind="activation") for rank in (0, 1))]


def merge(capsys, *paths):
    status = main(["merge", *map(str, paths)])
    printed = capsys.readouterr()
    return status, " ".join((printed.out + printed.err).split())


def shard(folder, rank):
    return next(folder.rank_shards(0, rank).iterdir())


def assert_whole(root):
    run = open_run(root)
    assert run.summary()["complete"].to_pylist() == [True, True]
    assert run.summary(kind="grad")["fingerprint"].to_pylist() == [
        statistics(VALUES)["fingerprint"]
    ]
    assert len(run.shards()) == len(ROWS)


def test_the_closing_summary_says_how_the_job_went(tmp_path, capsys, monkeypatch):
    rows = [
        row([loss + rank], kind="logged", name="loss", step=step, rank=rank)
        for step, loss in ((3, 4.0), (4, 2.0))
        for rank in (0, 1)
    ]
    records = {
        0: {"warnings": ["hook [b]x[/b] never fired"], "patterns": {"a": True, "b": False}},
        1: {"rows_dropped": 5, "patterns": {"a": False, "b": False}},
    }
    write_run(tmp_path / "my run", [*rows, row([np.nan], step=4)], records=records)
    monkeypatch.chdir(tmp_path)
    # A job's closing merge inherits these.
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    status, text = merge(capsys, "my run")
    assert status == 0
    for part in (
        "steps 3-4",
        "5 in shards, 3 in the summary",
        "loss 4.5 at step 3 -> 2.5 at step 4",
        "1 row with NaN or Inf; first at step 4, grad w",
        "ranks 0-1 finished",
        "5 rows dropped by rank 1",
        "rank 0: hook [b]x[/b] never fired",
        "the pattern 'b' matched no name",
        "distprobe show 'my run'",
    ):
        assert part in text
    assert "pattern 'a'" not in text


def scramble(path):
    """Overwrite one column's pages, and leave the footer whole."""
    group = pq.read_metadata(path).row_group(0)
    columns = (group.column(i) for i in range(group.num_columns))
    sketch = next(column for column in columns if column.path_in_schema.startswith("sketch"))
    with path.open("r+b") as file:
        file.seek(sketch.dictionary_page_offset or sketch.data_page_offset)
        file.write(b"\xff" * sketch.total_compressed_size)


DAMAGE = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "empty": lambda path: path.write_bytes(b""),
    "text": lambda path: path.write_text("<html>502</html>"),
    "other parquet": lambda path: pq.write_table(pa.table({"a": [1]}), path),
    "scrambled": scramble,
    "dangling link": lambda path: (path.unlink(), path.symlink_to("gone")),
}


@pytest.mark.filterwarnings("ignore::distprobe.DistprobeWarning")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_is_named_and_the_merge_goes_on_without_it(tmp_path, capsys, damage):
    path = shard(write_run(tmp_path, ROWS), 1)
    DAMAGE[damage](path)
    for _ in range(2):
        status, text = merge(capsys, tmp_path)
        assert (status, path.name in text) == (1, True)
    found = pq.read_table(tmp_path / "summary.parquet", columns=["numel", "complete"]).to_pydict()
    assert found == {"numel": [1, 2], "complete": [False, False]}


def test_a_summary_that_is_damaged_inside_is_named_with_the_remedy(tmp_path, capsys):
    folder = write_run(tmp_path, ROWS)
    merge(capsys, tmp_path)
    scramble(folder.summary)
    os.utime(folder.summary, (0, 0))
    status, text = merge(capsys, tmp_path)
    assert (status, "summary.parquet is damaged; delete it" in text) == (2, True)


def test_a_copied_shard_counts_once_and_unfinished_files_not_at_all(tmp_path, capsys):
    folder = write_run(tmp_path, ROWS)
    shutil.copy(shard(folder, 1), folder.shards / "a copy.parquet")
    (folder.shards / ".half.tmp").write_text("PAR1")
    status, text = merge(capsys, tmp_path)
    assert (status, "4 in shards" in text) == (0, True)
    assert_whole(tmp_path)
    (folder.shards / "a copy.parquet").unlink()
    assert_whole(tmp_path)


@pytest.mark.parametrize(
    ("run_id", "version", "message"),
    [("b", b"1", "belongs to run b"), ("a", b"2", "format version 2")],
)
def test_a_shard_of_another_run_or_a_later_format_is_refused_by_name(
    tmp_path, capsys, run_id, version, message
):
    folder = write_run(tmp_path, ROWS, run_id="a")
    schema = SHARDS.with_metadata({**footer(run_id), VERSION_KEY: version})
    pq.write_table(pa.Table.from_pylist(ROWS, schema), folder.shards / "stray.parquet")
    status, text = merge(capsys, tmp_path)
    assert (status, "stray.parquet" in text, message in text) == (2, True, True)
    assert not folder.summary.exists()


@pytest.fixture
def nodes(tmp_path):
    """Two folders of one run, each with one rank's files."""
    return [
        write_run(
            tmp_path / f"node{rank}",
            [each for each in ROWS if each["rank"] == rank],
            world_size=2,
            records={1 - rank: None},
            run_id="shared",
        ).root
        for rank in (0, 1)
    ]


def test_the_folders_of_several_nodes_are_gathered_into_the_first(nodes, capsys):
    assert "rank 1 left no record and no rows" in merge(capsys, nodes[0])[1]
    for _ in range(2):
        status, text = merge(capsys, *nodes)
        assert (status, "ranks 0-1 finished" in text) == (0, True)
    shutil.rmtree(nodes[1])
    assert_whole(nodes[0])
    assert len(pd.read_parquet(nodes[0] / "shards")) == len(ROWS)


def test_a_folder_that_holds_the_nodes_folders_merges(nodes, tmp_path, capsys):
    assert merge(capsys, tmp_path)[0] == 0
    assert_whole(tmp_path)


def test_nodes_folders_copied_over_each_other_merge(nodes, capsys):
    for node in nodes:
        merge(capsys, node)
    shutil.copytree(nodes[1], nodes[0], dirs_exist_ok=True)
    assert merge(capsys, nodes[0])[0] == 0
    assert_whole(nodes[0])


def test_folders_of_different_runs_are_refused_and_left_alone(tmp_path, capsys):
    runs = [write_run(tmp_path / name, ROWS).root for name in "ab"]
    before = set(tmp_path.rglob("*"))
    assert merge(capsys, *runs)[0] == merge(capsys, tmp_path)[0] == 2
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "name",
    ['it\'s "é" 日本/rank=7/step=1', "a*/[0-9]?{x,y}", "back\\slash[1]", os.fsdecode(b"\xff")],
)
def test_any_path_works(tmp_path, capsys, name):
    write_run(tmp_path / "ab/1x{x,y}", [row([9.0])])
    folder = write_run(tmp_path / name, ROWS)
    assert merge(capsys, folder.root)[0] == 0
    assert_whole(folder.root)
    assert open_run(folder.root).shards()["rank"].to_pylist() == [0, 0, 1, 1]
