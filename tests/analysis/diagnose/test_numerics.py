"""Spikes of updates, and tensors that are small or growing for a harmless reason."""

import pytest

from tests.analysis.diagnose.test_rules import VALUES, found
from tests.analysis.runs import row

MATRIX = VALUES.reshape(4, 4)


@pytest.mark.parametrize(("start", "rules"), [(2e-8, []), (2e-4, ["growth"])])
def test_growth_to_a_size_that_is_still_nothing_is_left_alone(tmp_path, start, rules):
    rows = [row(VALUES * start * 3000 ** (n / 39), kind="param", step=n) for n in range(40)]
    assert [each[0] for each in found(tmp_path, rows)] == rules


@pytest.mark.parametrize(("last_loss", "rules"), [(1e-4, []), (2.0, ["underflow"])])
def test_faint_gradients_are_no_fault_once_the_loss_has_converged(tmp_path, last_loss, rules):
    rows = []
    for n in range(20):
        size, loss = (1e-2, 2.0) if n < 10 else (1e-9, last_loss)
        rows += [
            row(MATRIX * size, kind="grad", step=n, compute_dtype="float16", lr=0.1, eps=1e-8),
            row([loss], kind="logged", name="loss", step=n, seq=1),
        ]
    assert [each[0] for each in found(tmp_path, rows)] == rules


@pytest.mark.parametrize(("rate", "rules"), [(0.1, [("spike", 10)]), (2.0, [])])
def test_an_update_spikes_unless_the_learning_rate_rose_with_it(tmp_path, rate, rules):
    rows = [row(VALUES, kind="update", step=n, lr=0.1) for n in range(10)]
    rows.append(row(VALUES * 20, kind="update", step=10, lr=rate))
    assert [(each[0], each[2]) for each in found(tmp_path, rows)] == rules
