"""What the tests of several stacks work out from a summary."""

import math

from tests.probe.jobs import assert_describes


def norm_of(rows, step, kind):
    """The L2 norm of all the tensors of this kind together."""
    return math.hypot(*(row["l2"] for key, row in rows.items() if key[:2] == (step, kind)))


def assert_gathered(row, tensor):
    """`row` describes `tensor`. Gathering changes a NaN's bits, so then hashes are left out."""
    assert row["complete"] and row["global_shape"] == list(tensor.shape)
    assert_describes(row, *([tensor, tensor.new_empty(0)] if tensor.isnan().any() else [tensor]))
