"""An abort in native code saves the job's rows, and still ends the job, soon and where it stood."""

import ctypes
import faulthandler
import os
import resource
import signal
import threading
import time

import pytest

import distprobe
from distprobe.format.attempts import read_ranks
from distprobe.format.folder import open_folder
from distprobe.probe.output import aborting, writer
from harness.cluster_faults import start, steps_on_disk, training
from tests.probe.jobs import attach, shards

libc = ctypes.CDLL(None)


def four_steps(run_dir, **keys):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Only the abort can have written the rows.
    writer.FIRST_INTERVAL = writer.LAST_INTERVAL = 1000
    model, optimizer, step = training()
    probe = attach(model, optimizer, run_dir, "grads", **keys)
    for _ in range(4):
        step()
    return probe


def on_native_threads(count):
    """Like NCCL's watchdogs, one for each process group, which Python knows nothing of."""
    for _ in range(count):
        libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    time.sleep(60)


ABORTS = {
    "with the GIL": os.abort,
    "without the GIL": lambda: libc.abort(),
    "on a native thread": lambda: on_native_threads(1),
    "on two at once": lambda: on_native_threads(2),
}


def aborts(pipe, run_dir, how, keys):
    four_steps(run_dir, **keys)
    ABORTS[how]()


def ended(job, run_dir, *arguments):
    process, pipe = start(job, run_dir, *arguments)
    process.join()
    return process.exitcode, pipe


@pytest.mark.parametrize("how", ABORTS)
def test_an_abort_loses_no_row_and_keeps_the_exit_status(tmp_path, how):
    assert ended(aborts, tmp_path, how, {})[0] == -signal.SIGABRT
    assert steps_on_disk(tmp_path, 0) == 4
    (record,) = read_ranks(open_folder(tmp_path), 0)
    assert (record.aborted, record.last_step) == (True, 3)


def test_the_flight_recorder_is_emptied_and_diagnose_tells_of_the_abort(tmp_path):
    ended(aborts, tmp_path, "on a native thread", {"flight": 8})
    assert steps_on_disk(tmp_path, 0) == 4
    (found,) = distprobe.open_run(tmp_path).diagnose().findings
    assert (found.rule, found.step) == ("missing_rank", 3)
    assert found.message.startswith("rank 0 died in an abort;")
    assert not any("loses up to a minute" in line for line in found.evidence)


def goes_on_after_the_abort(pipe, run_dir):
    four_steps(run_dir)
    saving = threading.Event()
    aborting.before_abort(lambda: (saving.set(), time.sleep(0.5)))
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    # As a stream would that NCCL has let go, this returns while the rows are being saved.
    saving.wait()
    pipe.send("saved a checkpoint")


def test_the_job_stands_still_while_its_rows_are_saved(tmp_path):
    code, pipe = ended(goes_on_after_the_abort, tmp_path)
    assert code == -signal.SIGABRT
    with pytest.raises(EOFError):
        pipe.recv()


def aborts_while_the_gil_is_stuck(pipe, run_dir):
    aborting.PATIENCE = 0.3
    four_steps(run_dir)
    holding = ctypes.PyDLL(None)
    holding.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.abort, None)
    holding.pause()


def test_the_process_dies_even_if_nothing_can_be_saved(tmp_path):
    assert ended(aborts_while_the_gil_is_stuck, tmp_path)[0] == -signal.SIGABRT


def with_faulthandler(pipe, run_dir, order):
    log = (run_dir.parent / "log").open("w")
    faulthandler.disable()
    if order == "before":
        faulthandler.enable(log)
    probe = four_steps(run_dir.parent / "first" if order == "between" else run_dir)
    faulthandler.enable(log)
    if order == "between":
        probe.close()
        four_steps(run_dir)
    os.abort()


@pytest.mark.parametrize("order", ["before", "after", "between"])
def test_faulthandler_still_prints_its_stacks_once(tmp_path, order):
    assert ended(with_faulthandler, tmp_path / "run", order)[0] == -signal.SIGABRT
    assert (tmp_path / "log").read_text().count("Fatal Python error: Aborted") == 1
    assert steps_on_disk(tmp_path / "run", 0) == 4


def a_child_aborts(pipe, run_dir):
    with four_steps(run_dir):
        if (child := os.fork()) == 0:
            os.abort()
        pipe.send(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def test_a_childs_abort_is_its_own(tmp_path):
    code, pipe = ended(a_child_aborts, tmp_path)
    (record,) = read_ranks(open_folder(tmp_path), 0)
    assert (code, pipe.recv(), record.aborted) == (0, -signal.SIGABRT, False)


def is_sent_the_signal(pipe, run_dir):
    faulthandler.disable()
    four_steps(run_dir)
    os.kill(os.getpid(), signal.SIGABRT)
    time.sleep(60)


def test_a_signal_from_outside_takes_its_core_dump_at_once(tmp_path):
    assert ended(is_sent_the_signal, tmp_path)[0] == -signal.SIGABRT
    assert shards(tmp_path) == []


def closes(pipe, run_dir):
    def handler():
        libc.sigaction(signal.SIGABRT, None, ctypes.byref(action := aborting._Action()))
        return action.handler

    before, probe = handler(), four_steps(run_dir)
    during = handler()
    probe.close()
    pipe.send((during == before, handler() == before))


def test_closing_puts_the_handler_back(tmp_path):
    assert ended(closes, tmp_path)[1].recv() == (False, True)
