"""The dumps of a rank that stalls. Each test waits for what it needs, however long that takes."""

import ctypes
import sys
import time

import pytest

from distprobe import ConfigError
from distprobe.format.folder import open_folder
from distprobe.format.stalls.dumps import dumps_path, gil_path, read_dumps
from distprobe.format.stalls.frames import own_frames, short
from distprobe.probe.progress import watchdog
from tests.probe.jobs import attach
from tests.probe.progress.jobs import Slow, SlowSGD, tokens

pytestmark = [pytest.mark.slow, pytest.mark.timeout(60)]


@pytest.fixture
def job(tmp_path, monkeypatch):
    """A model under a probe that selects none of its steps, and a function that takes one."""
    monkeypatch.setattr(watchdog, "STALL_STEPS", 0)
    model = Slow()
    optimizer = SlowSGD(model)

    def step():
        model(tokens()).backward()
        optimizer.step()

    step()
    with attach(model, optimizer, tmp_path, "timing", steps=0, stall_seconds=0.3):
        step(), step()
        yield model, step


def dumps(run_dir):
    return [dump for dump in read_dumps(open_folder(run_dir), 0, 0) if (dump.step or 2) >= 2]


def test_a_stall_is_written_once_with_its_line_and_no_value_and_then_marked_as_over(job, tmp_path):
    model, step = job
    path, lines = dumps_path(open_folder(tmp_path), 0, 0), []

    def stick(*_):
        password = "hunter" + "2"
        while not (path.exists() and '"head"' in path.read_text()):
            lines.append(sys._getframe().f_lineno), time.sleep(0.7)
        return password and None

    hook = model.head.register_forward_pre_hook(stick)
    step()
    hook.remove()
    while not dumps(tmp_path)[-1].ended:
        step()
    (dump,) = [dump for dump in dumps(tmp_path) if dump.module == "head"]
    assert (dump.reason, dump.step, dump.phase, dump.moving) == ("stall", 2, "forward", False)
    assert short(own_frames(dump.stack)[-1]) == f"test_watchdog.py:{lines[0]} in stick"
    assert dump.idle_seconds >= 0.3 and "hunter" not in path.read_text()


def test_a_held_gil_is_on_record_until_it_is_released(job, tmp_path):
    _, step = job
    path, libc = gil_path(open_folder(tmp_path), 0, 0), ctypes.PyDLL(None)
    while not path.exists():
        step()
    # Only native code can look at the file while the GIL is held.
    command = (
        f"for n in $(seq 100); do test -s {path} && break; sleep 0.05; done; cp {path} {path}~"
    )
    while not path.with_suffix(".txt~").exists():
        step(), time.sleep(0.1), libc.system(command.encode())
    while path.stat().st_size:
        step()
    path.with_suffix(".txt~").replace(path)
    held = dumps(tmp_path)[-1]
    assert held.reason == "gil"
    assert held.stack[-1].endswith(" in test_a_held_gil_is_on_record_until_it_is_released")


def test_a_job_that_never_stalls_leaves_no_file_and_zero_turns_the_watchdog_off(tmp_path):
    model = Slow()
    for seconds in (3, 0):
        with attach(model, SlowSGD(model), tmp_path, "timing", stall_seconds=seconds):
            time.sleep(0.4)
    assert list(tmp_path.glob("attempts/*/stacks/*")) == []
    assert not (tmp_path / "attempts/0001/stacks").exists()


@pytest.mark.parametrize("seconds", [-1, 0.001, "soon", float("nan")])
def test_a_wrong_limit_is_refused(tmp_path, seconds):
    with pytest.raises(ConfigError, match="stall_seconds is"):
        attach(Slow(), None, tmp_path, "timing", stall_seconds=seconds)


def test_the_users_frames_are_kept_with_the_innermost_of_a_library():
    packages = "/env/lib/python3.12/site-packages"
    stack = [
        "<frozen runpy>:88 in _run_code",
        "/home/me/train.py:40 in main",
        f"{packages}/transformers/trainer.py:2000 in train",
        f"{packages}/torch/nn/modules/module.py:1700 in _call_impl",
        f"{packages}/transformers/models/llama/modeling_llama.py:300 in forward",
        "/env/lib/python3.12/threading.py:355 in wait",
    ]
    assert list(map(short, own_frames(stack))) == [
        "train.py:40 in main",
        "transformers/models/llama/modeling_llama.py:300 in forward",
    ]
