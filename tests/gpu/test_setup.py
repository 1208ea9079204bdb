"""The setup probe on a device: it finds what it finds on the CPU, and never waits for it."""

import warnings

import pytest
import torch

import distprobe
from harness.faults import setup
from tests.probe.test_setup import found
from tests.stats.oracle import DEVICE

needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="set DISTPROBE_TEST_DEVICE=cuda")
pytestmark = needs_gpu
JOBS = [
    setup.end_masked,
    setup.not_shifted,
    setup.column_against_row,
    setup.detached_penalty,
    setup.cleared_for_each_micro_batch,
    setup.initialised_again,
    setup.buffer_of_garbage,
    setup.auxiliary_loss_forgotten,
    setup.entropy_of_the_wrong_mean,
    setup.teacher_on_both_sides,
    setup.recomputed_with_new_masks,
    setup.spectral_norm_never_iterated,
    setup.new_head_frozen,
]


def waits_of(job):
    """How often `job` makes the host wait for the device."""
    with warnings.catch_warnings(record=True) as caught, torch.device(DEVICE):
        warnings.simplefilter("always")
        torch.manual_seed(0)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            job(True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    return [
        f"{each.filename}:{each.lineno}" for each in caught if "synchroniz" in str(each.message)
    ]


@pytest.mark.parametrize("job", JOBS)
def test_a_fault_is_named_with_no_further_wait(job, tmp_path):
    rule, says, _ = setup.FAULTS[job]
    # Module calls are watched only in a job that has compiled nothing.
    torch.compiler.reset()
    alone = waits_of(job)
    with distprobe.attach(probes=["setup", "inputs"], run_dir=tmp_path, on_error="raise"):
        probed = waits_of(job)
    assert len(probed) <= len(alone), probed
    assert [(name, says in each.message) for name, each in found(tmp_path)] == [(rule, True)]
