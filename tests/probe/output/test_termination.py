"""SIGTERM saves the job's rows, and a signal that is meant for a child never ends the job."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import time

import pytest

from distprobe.format.attempts import read_attempts, read_ranks
from distprobe.format.folder import open_folder
from harness.cluster_faults import start, steps_on_disk, training
from tests.probe.jobs import attach


def forks_and_terminates(pipe, run_dir):
    model, optimizer, step = training()
    with attach(model, optimizer, run_dir, "grads"):
        codes = []
        for _ in range(20):
            step()
            if (child := os.fork()) == 0:
                time.sleep(20)
                os._exit(0)
            os.kill(child, signal.SIGTERM)
            codes.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        with multiprocessing.get_context("fork").Pool(4) as pool:
            pool.map(abs, [1, 2])
        # Native code forks without running Python's fork handlers.
        libc = ctypes.PyDLL(None)
        if (child := libc.fork()) == 0:
            libc.sleep(20)
            libc.sleep(20)
            libc._exit(0)
        os.kill(child, signal.SIGTERM)
        ended_by_a_signal = os.WIFSIGNALED(os.waitpid(child, 0)[1])
        pipe.send((codes, ended_by_a_signal, signal.pthread_sigmask(signal.SIG_BLOCK, [])))


def test_a_terminated_child_dies_and_the_job_goes_on(tmp_path):
    process, pipe = start(forks_and_terminates, tmp_path)
    assert pipe.recv() == ([-signal.SIGTERM] * 20, True, set())
    process.join()
    assert (process.exitcode, steps_on_disk(tmp_path, 0)) == (0, 20)


def forks_before_it_trains(pipe, run_dir):
    with attach(None, None, run_dir, "grads") as probe:
        model, _, step = training()
        if (child := os.fork()) == 0:
            with probe.scope(model, "all"):
                step()
            probe.log("x", 1.0)
            probe.checkpoint("model.pt")
            probe.step()
            os._exit(0)
        pipe.send((os.waitpid(child, 0)[1], read_attempts(open_folder(run_dir))))
        step()


def test_a_forked_child_opens_no_attempt_whatever_it_calls(tmp_path):
    process, pipe = start(forks_before_it_trains, tmp_path)
    assert pipe.recv() == (0, [])
    process.join()
    assert steps_on_disk(tmp_path, 0) == 1


def swaps_the_handler(pipe, run_dir, how):
    def handler(*_):
        pipe.send("handled")

    model, optimizer, step = training()
    if how == "set before attach":
        old = signal.signal(signal.SIGTERM, handler)
    attach(model, optimizer, run_dir, "grads")
    if how == "set after attach":
        old = signal.signal(signal.SIGTERM, handler)
    if how == "asyncio":
        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGTERM, handler)
        signal.raise_signal(signal.SIGTERM)
        loop.run_until_complete(asyncio.sleep(0.05))
        loop.close()
    else:
        signal.raise_signal(signal.SIGTERM)
        signal.signal(signal.SIGTERM, old)
    for _ in range(4):
        step()
    signal.raise_signal(signal.SIGTERM)
    time.sleep(60)


@pytest.mark.parametrize("how", ["set before attach", "set after attach", "asyncio"])
def test_a_handler_that_is_swapped_and_restored_leaves_the_final_flush(tmp_path, how):
    process, pipe = start(swaps_the_handler, tmp_path, how)
    assert pipe.recv() == "handled"
    process.join()
    (record,) = read_ranks(open_folder(tmp_path), 0)
    assert (process.exitcode, record.status) == (-signal.SIGTERM, "terminated")
    assert steps_on_disk(tmp_path, 0) == 4
