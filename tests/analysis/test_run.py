"""`open_run` and `Run`."""

import gc
import os
import subprocess
import sys
import tempfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from distprobe import ConfigError, DistprobeWarning, InputError, open_run
from distprobe.format.folder import create_folder
from distprobe.format.schema import CHECKPOINTS, SHARDS, SUMMARY
from tests.analysis.runs import row, write_run, write_shards

NAME = 'it\'s "a"; -- [b]*/../é'


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Attempt 0 runs steps 0 to 3 on two ranks, and attempt 1 steps 2 to 4 on one."""
    rows = [row([1.0], step=step, rank=rank) for step in range(4) for rank in (0, 1)]
    rows += [row([2.0], step=step, attempt=1) for step in range(2, 5)]
    rows += [row([3.0], kind="input", name=NAME)]
    return open_run(write_run(tmp_path_factory.mktemp("run"), rows).root)


def test_the_summary_keeps_attempts_apart_and_latest_has_one_for_each_step(run):
    kept = [(r["attempt"], r["step"], r["mean"]) for r in run.summary(kind="grad").to_pylist()]
    assert kept == [*((0, step, 1) for step in range(4)), *((1, step, 2) for step in (2, 3, 4))]
    for view in ("latest", "latest_shards"):
        found = run.sql(f"SELECT DISTINCT step, attempt FROM {view} ORDER BY step")
        assert found["attempt"].to_pylist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("filters", "steps"),
    [
        ({"step": 3, "rank": 1}, [3]),
        ({"step": "1-:2", "rank": [1]}, [1, 3]),
        ({"step": range(3), "attempt": 1}, [2]),
        ({"step": "0-999999999999", "kind": ["input", "param"]}, [0]),
        ({"name": NAME}, [0]),
        ({"mean": 2.0, "shard": None}, [2, 3, 4]),
        ({"name": []}, []),
    ],
)
def test_filters_take_values_lists_and_ranges(run, filters, steps):
    assert run.shards(**filters)["step"].to_pylist() == steps


def test_an_unknown_column_suggests_the_nearest(run):
    with pytest.raises(ConfigError, match="did you mean 'kind'"):
        run.summary(kinds="grad")


def test_sql_takes_parameters_and_reports_mistakes(run):
    assert run.sql("SELECT mean FROM summary WHERE name = ?", [NAME]).to_pylist() == [{"mean": 3}]
    with pytest.raises(InputError, match="nothing"):
        run.sql("SELECT * FROM nothing")
    with pytest.raises(ConfigError, match="empty"):
        run.sql(" -- only a remark")


def test_a_run_with_no_rows_yet_has_empty_tables(tmp_path):
    run = open_run(create_folder(tmp_path).root)
    tables = (run.summary(), run.shards(), run.checkpoints())
    assert [t.column_names for t in tables] == [s.names for s in (SUMMARY, SHARDS, CHECKPOINTS)]
    assert not any(tables)


def test_files_may_have_more_or_fewer_nullable_columns(tmp_path):
    folder = write_run(tmp_path, [row([1.0], lr=0.1)])
    older = pa.schema(
        field for field in SHARDS if field.name not in ("lr", "sketch", "bounds", "slot", "call")
    )
    write_shards(folder, [row([2.0], rank=1)], older)
    write_shards(folder, [row([3.0], rank=2, novel=7)], SHARDS.append(pa.field("novel", pa.int8())))
    run = open_run(tmp_path)
    assert run.shards()["novel"].to_pylist() == [None, None, 7]
    assert run.summary().select(["numel", "mean", "lr"]).to_pylist() == [
        {"numel": 3, "mean": 2, "lr": 0.1}
    ]


def test_a_read_only_run_is_merged_in_a_temporary_folder(tmp_path, monkeypatch):
    folder = write_run(tmp_path / "run", [row([1.0])])
    open_run(folder.root)
    write_shards(folder, [row([2.0], step=1)])
    # File modes do not bind root, which the tests may run as.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    before = {path: path.stat().st_mtime_ns for path in folder.root.rglob("*")}
    run = open_run(folder.root)
    assert run.summary()["mean"].to_pylist() == [1, 2]
    assert {path: path.stat().st_mtime_ns for path in folder.root.rglob("*")} == before
    assert len(pq.read_table(folder.summary)) == 1
    del run
    gc.collect()
    assert list(tmp_path.iterdir()) == [folder.root]


def test_a_file_that_is_left_out_is_warned_of(tmp_path):
    (write_run(tmp_path, [row([1.0])]).shards / "x.parquet").touch()
    with pytest.warns(DistprobeWarning, match="x.parquet"):
        assert len(open_run(tmp_path).summary()) == 1


def test_reading_a_run_imports_neither_torch_nor_pandas(tmp_path):
    write_run(tmp_path, [row([1.0]), row([1.0], kind="saved_param", slot="c")])
    code = (
        "import sys; from distprobe.cli import main; main(['show', sys.argv[1]]);"
        "sys.exit(sorted({'torch', 'pandas'} & set(sys.modules)) or 0)"
    )
    done = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "c unchecked" in done.stdout
