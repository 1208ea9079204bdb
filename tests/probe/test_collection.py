"""The job's garbage collector is left as it was found."""

import gc

from distprobe.probe.output.recorder import without_collection


def test_two_threads_that_overlap_leave_the_collector_on(monkeypatch):
    first, is_enabled = without_collection(), gc.isenabled

    def as_the_first_leaves():
        seen = is_enabled()
        first.__exit__(None, None, None)
        return seen

    first.__enter__()
    try:
        with monkeypatch.context() as patch:
            patch.setattr(gc, "isenabled", as_the_first_leaves)
            with without_collection():
                pass
        assert gc.isenabled()
    finally:
        gc.enable()
