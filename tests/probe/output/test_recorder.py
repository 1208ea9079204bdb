"""The recorder alone: the order of its rows, their values, and the bounds on what it holds."""

import tracemalloc

import pytest
import torch

from distprobe import DistprobeWarning
from distprobe.format.attempts import RankRecord
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.model.layouts import Layout
from distprobe.probe.output import recorder as module
from distprobe.probe.output.copies import Budget
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.output.rows import Item, Step, finish
from distprobe.stats import StatsOptions


@pytest.fixture
def record():
    return RankRecord(0, 0)


@pytest.fixture
def recorder(record):
    errors = ErrorReporter(record, raise_errors=True)
    return module.Recorder(
        StatsOptions(), record, errors, Budget(10**6, DeviceBudget(0, errors), errors)
    )


def items(**values):
    return [Item(k, torch.tensor(v, dtype=torch.float64), Layout()) for k, v in values.items()]


def written(recorder, record, *columns):
    table = finish(recorder.take(seal=True, patience=0), record).table
    return list(zip(*(table[name].to_pylist() for name in columns), strict=True))


def test_rows_are_numbered_in_order_and_read_before_the_tensor_changes(recorder, record):
    first, second, (reused,) = Step(3), Step(4), items(a=1.0)
    recorder.record(first, "grad", [reused, *items(b=2.0)])
    reused.tensor.fill_(5)
    recorder.record(first, "grad", [reused])
    recorder.record(second, "grad", [reused])
    assert written(recorder, record, "step", "name", "seq", "call", "mean") == [
        *((3, "a", 0, 0, 1), (3, "b", 1, 0, 2), (3, "a", 2, 1, 5), (4, "a", 0, 0, 5))
    ]


def test_held_rows_count_only_when_released_and_then_in_that_place(recorder, record):
    step = Step(0)
    recorder.hold("unclipped_grad", items(replaced=1.0))
    held = recorder.hold("unclipped_grad", items(kept=2.0))
    recorder.record(step, "activation", items(before=3.0))
    recorder.release(step, "unclipped_grad", held)
    recorder.record(step, "grad", items(after=4.0))
    assert written(recorder, record, "name", "mean") == [("before", 3), ("kept", 2), ("after", 4)]


def test_rows_past_the_limit_are_dropped_and_counted_on_every_path(recorder, record, monkeypatch):
    monkeypatch.setattr(module, "MAX_OPEN_ROWS", 2)
    step = Step(0)
    recorder.record(step, "grad", items(a=1.0, b=2.0))
    with pytest.warns(DistprobeWarning, match="dropped"):
        recorder.record(step, "grad", items(c=3.0))
    recorder.release(step, "grad", recorder.hold("grad", items(d=4.0, e=5.0)))
    assert (record.rows_dropped, written(recorder, record, "name")) == (3, [("a",), ("b",)])
    recorder.record(step, "grad", items(f=6.0))
    assert written(recorder, record, "name", "mean") == [("f", 6)]


def test_a_step_that_does_not_end_still_hands_over_its_rows(recorder, monkeypatch):
    monkeypatch.setattr(module, "MAX_UNSEALED_ROWS", 3)
    step = Step(0)
    for _ in range(7):
        recorder.record(step, "logged", items(a=1.0))
    assert [len(batch.rows) for batch in recorder.take(seal=False, patience=0)] == [3, 3]


def test_few_rows_are_kept_back_unless_one_is_not_finite(recorder):
    recorder.record(Step(0), "grad", items(a=1.0))
    assert recorder.take(seal=True, patience=0, least=10) == []
    recorder.record(Step(1), "grad", items(a=float("nan")))
    assert len(recorder.take(seal=True, patience=0, least=10)) == 2


@pytest.mark.parametrize("value", [0.1, 2.0**-149, 2.0**-150, 2.0**127, 2.0**128, 5e-324])
def test_a_logged_float_keeps_its_exponent_in_and_outside_float32s_range(recorder, record, value):
    recorder.record(Step(0), "logged", items(a=value))
    exponent = torch.frexp(torch.tensor(value, dtype=torch.float64)).exponent.item() - 1
    assert written(recorder, record, "mean", "hist_exp", "hist_count") == [(value, [exponent], [1])]


def test_a_logged_float_waits_in_no_more_memory_than_a_float32_row(recorder):
    def size(dtype):
        step, given = Step(0), [Item("a", torch.tensor(0.1, dtype=dtype), Layout())]
        recorder.record(step, "logged", given)
        tracemalloc.start()
        for _ in range(100):
            recorder.record(step, "logged", given)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held

    assert size(torch.float64) < 1.2 * size(torch.float32)
