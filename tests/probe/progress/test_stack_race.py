"""Reading the stack of a thread that is running must never touch a frame that it has left."""

import gc
import os
import threading

from distprobe.probe.progress import gil, stacks
from tests.ranks import run_ranks

DEPTH = 300


def _read_while_the_collector_lets_it_return():
    deep, go = threading.Event(), threading.Event()

    def descend(depth):
        return descend(depth - 1) if depth > 1 else deep.set() or go.wait()

    (thread := threading.Thread(target=descend, args=(DEPTH,))).start()
    deep.wait()
    gc.freeze()
    gc.collect()
    # The walk makes an object for each frame, and so starts a collection on its way. A finalizer
    # that frees a tensor gives up the GIL, as this callback does.
    gc.set_threshold(DEPTH // 3)
    gc.callbacks.append(lambda *_: go.set() or thread.join())
    try:
        frames = stacks.frames_of_thread(thread.ident)
    finally:
        gc.callbacks.pop()
        go.set()
    return [frame.f_code.co_name for frame, _ in frames]


def test_the_stack_of_a_thread_that_runs_on_is_whole():
    [names] = run_ranks(_read_while_the_collector_lets_it_return, 1, process_group=False)
    assert names[:3] == ["_bootstrap", "_bootstrap_inner", "run"]
    assert names.count("descend") == DEPTH


def _suspended_past_the_alarm(path):
    alarm, pid = gil.GilAlarm(path, gil.count_down(), nap=0.05), os.getpid()
    alarm.put_off(1)
    # The shell does all the looking, so that this thread's frames hold still.
    early = os.system(f"kill -STOP {pid}; sleep 1.5; kill -CONT {pid}; sleep 0.1; test -s {path}")
    os.system(f"until grep -q _suspended_past_the_alarm {path}; do sleep 0.1; done; sleep 0.2")
    return early == 0


def test_the_alarm_for_a_held_gil_does_not_count_the_time_that_the_job_is_suspended(tmp_path):
    path = tmp_path / "stacks.txt"
    assert run_ranks(_suspended_past_the_alarm, 1, path, process_group=False, timeout=30) == [False]
