"""`distprobe watch`, on runs that change between its looks.

Streams are read back by TensorBoard's and W&B's own readers, and the screen by a terminal emulator.
"""

import contextlib
import io
import json
import math
import shutil
import socket
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import pyte
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from distprobe.analysis import follow
from distprobe.analysis.diagnose import incremental
from distprobe.cli import main
from distprobe.cli.commands import watch as command
from distprobe.cli.watching import notify
from distprobe.format.attempts import AttemptRecord, RankRecord, write_attempt, write_rank
from distprobe.format.errors import InputError
from distprobe.format.folder import create_folder
from tests.analysis.runs import row, sharded, write_shards

VALUES = np.linspace(-1, 2, 8)
NORM = float(np.linalg.norm(VALUES))
NAME = "layers.1.$(touch ran)*x*"
# Process ids end at 2**22.
NO_PROCESS = 2**22 + 1


class Job:
    """Writes what two ranks would. The loss is 10 - step, and rank 1 has NaN at the step `bad`."""

    def __init__(self, root):
        self.root, self.attempt = root, -1

    def start(self):
        self.folder, self.attempt = create_folder(self.root), self.attempt + 1
        write_attempt(self.folder, AttemptRecord(self.attempt, 2))
        self.end("running")

    def train(self, steps, bad=None, ranks=(0, 1)):
        rows = []
        for step in steps:
            own = {"attempt": self.attempt, "step": step, "time": datetime.now(timezone.utc)}
            for name, scale in (("layers.0.weight", 3), ("layers.0.bias", 4), ("head.weight", 12)):
                rows += sharded(VALUES * scale, [3], name=name, seq=2, **own)
            for rank in (0, 1):
                output = VALUES * (np.nan if (step, rank) == (bad, 1) else 1 + rank / 10)
                rows.append(row(output, kind="activation", name=NAME, rank=rank, **own))
                loss = np.float64(10 - step + self.attempt / 2)
                rows.append(row(loss, kind="logged", name="loss", rank=rank, seq=1, **own))
        write_shards(self.folder, [each for each in rows if each["rank"] in ranks])

    def end(self, status, **fields):
        for rank in (0, 1):
            record = RankRecord(self.attempt, rank, status=status, updated=time.time(), **fields)
            write_rank(self.folder, record)


class Clock:
    """Stands for `time` in the command. Whenever that sleeps, the job takes its next turn."""

    monotonic, time = staticmethod(time.monotonic), staticmethod(time.time)

    def __init__(self, turns):
        self.turns, self.idle = iter(turns), 0

    def sleep(self, _):
        self.idle += next(self.turns, "over") == "over"
        assert self.idle < 4, "watch goes on after the job's end"


def watch(turns, *words, output=None):
    """Returns the exit status, and what was printed. `turns` is a generator that plays the job."""
    output, clock = output or io.StringIO(), Clock(turns)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(output):
        patch.setattr(command, "time", clock)
        patch.setattr(command, "_IDLE_LOOK", 0)
        status = main(["watch", *map(str, words)])
    assert next(clock.turns, "over") == "over", "watch ended before the job"
    return status, output.getvalue()


def events(printed, *kinds):
    return [e for e in map(json.loads, printed.splitlines()) if e["event"] in kinds]


def restarted_job(root):
    """Is preempted at step 5, resumes from step 4, and has a NaN at step 7."""
    job = Job(root)
    yield
    job.start()
    job.train(range(3), ranks=[0])
    yield
    job.train(range(3), ranks=[1])
    job.train(range(3, 6))
    yield
    job.end("terminated", last_step=5)
    yield
    job.start()
    job.train(range(4, 9), bad=7)
    yield
    job.end("finished", last_step=8)
    yield


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    root = tmp_path_factory.mktemp("watched")
    flags = ["--json", "--exec", "cat >> sent", "--tensorboard", "tb", "--wandb", "project"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
            patch.setenv(f"WANDB_{name}", str(root))
        status, printed = watch(restarted_job(root / "run"), "run", *flags)
        sys.modules["wandb"].teardown()
    return root, status, printed


def test_it_waits_for_the_run_follows_a_restart_and_ends_as_diagnose_does(watched, capsys):
    root, status, printed = watched
    assert status == main(["diagnose", str(root / "run"), "--json"]) == 1
    (end,) = events(printed, "end")
    assert (end["status"], end["findings"]) == (1, json.loads(capsys.readouterr().out)["findings"])
    first, second = (each["message"] for each in events(printed, "waiting"))
    assert "waiting for a job to start" in first and "for a restart" in second
    keys = ("attempt", "step", "loss", "loss_step", "ranks")
    assert [tuple(map(each.get, keys)) for each in events(printed, "progress")] == [
        (0, 2, None, None, {"running": [0, 1]}),
        (0, 5, 5, 5, {"terminated": [0, 1]}),
        (1, 8, 3.5, 7, {"running": [0, 1]}),
        (1, 8, 2.5, 8, {"finished": [0, 1]}),
    ]
    assert events(printed, "progress")[-1]["grad_norm"] == pytest.approx(13 * NORM)


def test_a_finding_is_told_once_while_the_job_runs_and_its_name_stays_text(watched):
    root, _, printed = watched
    (finding,) = events(printed, "finding")
    assert printed.index('"finding"') < printed.index('"finished"')
    keys = ("rule", "attempt", "step", "ranks", "name")
    assert tuple(map(finding.get, keys)) == ("non_finite", 1, 7, [1], NAME)
    sent = json.loads((root / "sent").read_text())
    assert sent == {key: finding[key] for key in finding.keys() - {"event", "time"}}
    assert not (root / "ran").exists()


def test_tensorboard_reads_each_step_once_from_its_last_attempt(watched):
    read = EventAccumulator(str(watched[0] / "tb/distprobe-run"), {"tensors": 0}).Reload()

    def series(tag):
        return [(each.step, make_ndarray(each.tensor_proto).item()) for each in read.Tensors(tag)]

    assert series("logged/loss") == [(step, 10 - step + 0.5 * (step >= 4)) for step in range(9)]
    for tag, scale in (("grad_norm/layers.0", 5), ("grad_norm/head", 12), ("global/grad_norm", 13)):
        assert series(tag) == [(step, pytest.approx(scale * NORM)) for step in range(9)]
    assert not [tag for tag in read.Tags()["tensors"] if "incomplete" in tag]
    ((step, text),) = series("findings/non_finite")
    assert step == 7 and text.decode().startswith("    error non_finite at step 7 of attempt 1")


def test_wandb_reads_every_attempts_steps_and_an_alert(watched):
    def read(*words):
        command = [sys.executable, "-m", "wandb", "leet", *words, watched[0] / "wandb"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    history = json.loads(read("history", "--keys", "logged/loss,grad_norm/*,attempt"))
    assert history["axes"]["logged/loss"] == "step"
    rows = [each for each in history["rows"] if "logged/loss" in each]
    assert [(each["attempt"], each["step"], each["logged/loss"]) for each in rows] == [
        *((0, step, 10 - step) for step in range(6)),
        *((1, step, 10.5 - step) for step in range(4, 9)),
    ]
    assert [each["grad_norm/layers.0"] for each in rows] == pytest.approx([5 * NORM] * 11)
    records = map(json.loads, read("inspect", "--json").splitlines())
    (alert,) = [record["alert"] for record in records if record["type"] == "alert"]
    assert alert["level"] == "ERROR" and f"{NAME} on rank 1" in alert["text"]


def short_job(root):
    job = Job(root)
    job.start()
    job.train(range(3))
    yield
    job.train(range(3, 6), bad=4)
    yield
    job.end("finished", last_step=5)
    yield


def test_a_pipe_gets_plain_lines(tmp_path):
    status, printed = watch(short_job(tmp_path), tmp_path)
    assert status == 1 and "\x1b" not in printed
    lines = [line[20:] for line in printed.splitlines() if line[:4].isdecimal()]
    assert lines[-3:] == [
        f"step 5, loss 6 at 4, grad norm {13 * NORM:.4g} at 4, ranks 0-1 running",
        f"step 5, loss 5, grad norm {13 * NORM:.4g}, ranks 0-1 finished",
        "the job has ended, and this is its diagnosis",
    ]


class Terminal(io.StringIO):
    encoding = "utf-8"

    def isatty(self):
        return True


def test_a_terminal_is_left_with_the_whole_finding_and_one_panel(tmp_path, monkeypatch):
    for name, value in {"TERM": "xterm", "COLUMNS": "80", "LINES": "80"}.items():
        monkeypatch.setenv(name, value)
    _, printed = watch(short_job(tmp_path), tmp_path, output=Terminal())
    screen = pyte.Screen(80, 80)
    pyte.Stream(screen).feed(printed.replace("\n", "\r\n"))
    above, _, rest = "\n".join(line.rstrip() for line in screen.display).partition("╭")
    panel, _, below = rest.partition("╯")
    assert "error non_finite at step 4" in above and "  look " in above
    assert [line.strip("│").split() for line in panel.splitlines()[2:5]] == [
        ["loss", "5", "at", "5", "█▇▆▄▃▁"],
        ["grad", "norm", f"{13 * NORM:.4g}", "at", "5", "▁" * 6],
        ["ranks", "ranks", "0-1", "finished"],
    ]
    assert "╭" not in rest and "1 error, 0 warnings" in below and not screen.cursor.hidden


def test_a_finding_in_the_newest_step_waits_one_look_for_the_other_ranks(tmp_path):
    def turns():
        job = Job(tmp_path)
        job.start()
        job.train(range(3))
        yield
        own = {"step": 3, "time": datetime.now(timezone.utc)}
        write_shards(job.folder, [row(VALUES * np.nan, kind="local_grad", seq=5, **own)])
        yield
        job.train([3], bad=3, ranks=[1])
        yield
        job.end("finished")
        yield

    (finding,) = events(watch(turns(), tmp_path, "--json")[1], "finding")
    assert (finding["kind"], finding["ranks"]) == ("activation", [1])


def test_killed_ranks_end_it_once_no_restart_has_come(tmp_path):
    job = Job(tmp_path)
    job.start()
    job.train(range(3))
    job.end("running", host=socket.gethostname(), pid=NO_PROCESS)
    status, printed = watch([], tmp_path, "--json", "--wait", 0)
    assert (status, events(printed, "progress")[-1]["ranks"]) == (1, {"dead": [0, 1]})
    assert [each["rule"] for each in events(printed, "finding")] == ["missing_rank"]


def test_it_outlasts_a_fault_of_the_disk_and_a_run_that_is_started_afresh(tmp_path, monkeypatch):
    def broken(*_):
        raise InputError("cannot list shards: Stale file handle")

    def turns():
        Job(tmp_path / "run").start()
        yield
        with monkeypatch.context() as patch:
            patch.setattr(follow, "read_run", broken)
            yield
        shutil.rmtree(tmp_path / "run")
        yield
        job = Job(tmp_path / "run")
        job.start()
        job.train(range(2))
        job.end("finished")
        yield

    status, printed = watch(turns(), tmp_path / "run", "--json")
    assert (status, events(printed, "progress")[-1]["loss"]) == (0, 9)
    assert "Stale file handle; trying again" in events(printed, "note")[0]["message"]


def test_a_long_run_gets_its_whole_pass_beside_the_looks(tmp_path, monkeypatch):
    def turns():
        job = Job(tmp_path)
        job.start()
        job.train(range(-90, 10), bad=-85)
        yield
        while not list(tmp_path.glob(".diagnosed-*")):
            time.sleep(0.05)
        yield
        job.end("finished")
        yield

    monkeypatch.setattr(incremental, "HISTORY_ROWS", 10)
    printed = watch(turns(), tmp_path, "--json")[1]
    assert [each["step"] for each in events(printed, "finding")] == [-85]
    assert printed.index('"running"') < printed.index('"finding"') < printed.index('"finished"')


@pytest.mark.parametrize(
    ("line", "news"),
    [
        ("echo no route >&2; exit 3", ["printed: no route", "failed with exit status 3"]),
        ("sleep 60 & wait", ["was ended after 0.5 s"]),
    ],
)
def test_a_command_that_fails_or_hangs_is_reported(monkeypatch, line, news):
    monkeypatch.setattr(notify, "TIMEOUT", 0.5 if "sleep" in line else 60)
    notifier = notify.Notifier(line)
    notifier.send({"rule": "spike", "message": "x" * 200_000, "size": math.nan})
    notifier.close(wait=True)
    assert notifier.take_news() == [f"--exec, for spike, {text}" for text in news]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["file"], "file is a file"),
        (["run", "--wait", "nan"], "'nan' is not a number of seconds"),
        (["run", "--exec", " "], "--exec is empty"),
        (["run", "--set", "spike.factr=2"], "did you mean 'spike.factor'"),
        (["run", "--tensorboard", "file"], "--tensorboard takes a folder"),
        (["run", "--tensorboard", "run/shards/tb"], "choose another --tensorboard"),
    ],
)
def test_a_mistake_is_one_message(tmp_path, monkeypatch, capsys, words, message):
    monkeypatch.chdir(tmp_path)
    create_folder("run")
    Path("file").touch()
    assert watch([], *words) == (2, "")
    assert message in capsys.readouterr().err
