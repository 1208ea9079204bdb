"""The writer and the error reporter, with no model and no ranks."""

import errno
import warnings

import pytest
import torch
import torch.distributed as dist

from distprobe import ConfigError, DistprobeWarning
from distprobe.format.attempts import RankRecord, read_ranks
from distprobe.probe import errors
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.model.layouts import Layout
from distprobe.probe.output import writer
from distprobe.probe.output.rank import RankOutput
from distprobe.probe.output.rendezvous import join_run
from distprobe.probe.output.rows import Item, Step
from distprobe.probe.settings import parse_settings
from tests.launch.cluster import until
from tests.probe.jobs import shards

pytestmark = pytest.mark.filterwarnings("ignore::distprobe.DistprobeWarning")


@pytest.fixture
def output(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "RETRY_PAUSES", (0, 0))
    return RankOutput(join_run(tmp_path), parse_settings(run_dir=tmp_path))


def add_step(output, number):
    item = Item("x", torch.full((3,), float(number)), Layout())
    output.recorder.record(Step(number), "logged", [item])
    output.writer.step_ended()


def written(output):
    """The steps and means on disk, and the rank's record there."""
    rows = [(row["step"], row["mean"]) for row in shards(output.folder.root)]
    return rows, read_ranks(output.folder, 0)[0]


def fail(monkeypatch, name, *raised):
    """Make the writer's function `name` raise each of `raised` in turn, and then work."""
    real, left = getattr(writer.Writer, name, None) or getattr(writer, name), list(raised)

    def failing(*args, **keys):
        if left:
            raise left.pop(0)
        return real(*args, **keys)

    monkeypatch.setattr(writer.Writer if hasattr(writer.Writer, name) else writer, name, failing)
    return left


def stale():
    return OSError(errno.ESTALE, "Stale file handle")


@pytest.mark.parametrize("name", ["atomic_path", "write_rank"])
def test_a_passing_write_error_costs_no_row_and_no_warning(output, monkeypatch, name):
    left = fail(monkeypatch, name, stale(), stale())
    add_step(output, 4)
    assert output.close("finished")
    rows, record = written(output)
    assert (rows, left) == ([(4, 4.0)], [])
    assert (record.status, record.rows_written, record.warnings) == ("finished", 1, [])


def test_rows_outlast_an_outage_and_go_into_the_next_file(output, monkeypatch):
    fail(monkeypatch, "atomic_path", stale(), stale(), stale())
    add_step(output, 0)
    output.writer.flush_soon()
    until(lambda: output.record.warnings, "the warning", 30)
    add_step(output, 1)
    output.close("finished")
    rows, record = written(output)
    assert (rows, record.rows_written, record.rows_dropped) == ([(0, 0.0), (1, 1.0)], 2, 0)


def test_a_rename_that_only_seemed_to_fail_doubles_no_row(output, monkeypatch):
    replace, left = type(output.folder.root).replace, [stale()]

    def doubtful(source, target):
        replace(source, target)
        if target.suffix == ".parquet" and left:
            raise left.pop()

    monkeypatch.setattr(type(output.folder.root), "replace", doubtful)
    add_step(output, 2)
    output.close("finished")
    assert (written(output)[0], left) == ([(2, 2.0)], [])


def test_rows_held_for_a_disk_that_stays_broken_are_bounded_and_counted(output, monkeypatch):
    monkeypatch.setattr(writer, "FILE_ROWS", 3)
    fail(monkeypatch, "atomic_path", *[stale()] * 99)
    for number in range(3):
        add_step(output, number)
    output.writer.flush_soon()
    until(lambda: output.record.rows_dropped == 3, "the rows to be dropped", 30)
    add_step(output, 3)
    output.close("finished")
    rows, record = written(output)
    assert (rows, record.rows_written, record.rows_dropped) == ([], 0, 4)


@pytest.mark.parametrize("error", [MemoryError("odd"), SystemExit("odd"), ConfigError("odd")])
@pytest.mark.parametrize("name", ["_collect", "_write_shard", "_do_chore"])
def test_no_error_ends_the_writer(output, monkeypatch, name, error):
    fail(monkeypatch, name, error)
    add_step(output, 0)
    output.writer.flush_soon()
    until(lambda: output.record.warnings, "the warning", 30)
    add_step(output, 1)
    output.close("finished")
    rows, record = written(output)
    assert (rows, record.status) == ([(0, 0.0), (1, 1.0)], "finished")
    assert record.warnings[0].endswith("odd") and "in failing" in record.tracebacks[0]


def test_a_ray_worker_has_saved_and_finished_once_it_leaves_its_group(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_RAYLET_PID", "1")
    output = RankOutput(join_run(tmp_path), parse_settings(run_dir=tmp_path))
    add_step(output, 0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.destroy_process_group()
    rows, record = written(output)
    assert (rows, record.status) == ([(0, 0.0)], "finished")
    add_step(output, 1)
    output.writer.flush_soon()
    until(lambda: written(output)[1].status == "running", "the record", 30)
    output.writer.pause(KeyError("batch"))
    assert written(output)[1].exception == "KeyError: 'batch'"
    output.close("finished")
    assert written(output)[1].exception is None


def test_a_failed_job_records_the_exception_behind_its_exit(output):
    try:
        try:
            {}["labels"]
        except KeyError:
            raise SystemExit(1) from None
    except SystemExit as error:
        output.close("failed", error)
    assert read_ranks(output.folder, 0)[0].exception == "KeyError: 'labels'"


def reported(*raised):
    record = RankRecord(0, 3)
    reporter = ErrorReporter(record, raise_errors=False)

    def broken(error):
        raise error

    for error in raised:
        reporter.guarded("read a tensor", broken)(error)
    return record


def test_each_different_error_is_reported_once_with_its_traceback():
    with pytest.warns(DistprobeWarning) as caught:
        record = reported(
            *(ValueError(f"bad size at step {step}") for step in range(20)),
            *(OSError(errno.EIO, "I/O error", name) for name in "ab"),
            ValueError("bad dtype"),
        )
    causes = [str(warning.message).partition("goes on: ")[2] for warning in caught]
    assert causes == [
        "ValueError: bad size at step 0",
        "OSError: [Errno 5] I/O error: 'a'",
        "ValueError: bad dtype",
    ]
    assert [text.splitlines()[-1] for text in record.tracebacks] == causes
    assert all("in broken" in text for text in record.tracebacks)


def test_errors_that_all_differ_and_are_long_take_bounded_room():
    record = reported(*(ValueError("x" * (9000 + n)) for n in range(50)))
    assert len(record.warnings) == len(record.tracebacks) == errors.MAX_ERRORS_EACH
    assert max(map(len, record.tracebacks)) < 9000


def test_a_job_that_turns_warnings_into_errors_still_sees_ours_and_goes_on(capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        reported(KeyError("k"))
    assert "rank 3: could not read a tensor" in capsys.readouterr().err


def test_an_old_job_writes_sooner_while_it_is_watched(output, monkeypatch):
    monkeypatch.setattr(writer, "FIRST_INTERVAL", 1.0)
    monkeypatch.setattr(writer, "LAST_INTERVAL", 1e6)
    output.writer._started -= 1e7
    add_step(output, 0)
    output.folder.watched.touch()
    until(lambda: output.record.rows_written, "the rows", 30)
    assert output.close("finished")
