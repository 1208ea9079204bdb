"""Reading the stack of a thread that is running must never touch a frame that it has left."""

import gc
import threading

from distprobe.probe.progress import stacks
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
