"""Diagnoses of the real four-rank hangs in harness/faults/stalls.py, while they hang and after."""

import pytest

from harness.faults import stalls
from harness.faults.stalls import EXPECTED, PAUSES

# `python scripts/plant_faults.py --hangs` runs every fault under both layouts.
HANGS = [
    ("stuck_loader", "fsdp"),
    ("skipped_exchange", "ddp"),
    ("most_skip", "fsdp"),
    ("skipped_metric", "fsdp"),
    ("other_size", "ddp"),
    ("other_collective", "ddp"),
    ("branch", "ddp"),
    ("branch", "fsdp"),
    ("killed", "fsdp"),
    ("held_gil", "ddp"),
]
JOBS = [*HANGS, *((name, "ddp") for name in PAUSES if name != "long_compile")]


@pytest.fixture(scope="module")
def captured(request, tmp_path_factory):
    """The folder of the runs, and what `diagnose` said of each while its job hung."""
    root = tmp_path_factory.mktemp("hangs")
    selected = [item for item in request.session.items if item.path == request.path]
    jobs = dict.fromkeys(item.callspec.params["job"] for item in selected)
    return root, stalls.capture(list(jobs), root)


@pytest.mark.parametrize("job", JOBS, ids="-".join)
def test_a_hang_is_explained_while_it_lasts_and_a_pause_is_none(captured, job):
    assert stalls.misses(job[0], captured[1][job]) == []


@pytest.mark.parametrize("job", [HANGS[0], HANGS[-1]], ids="-".join)
def test_the_files_alone_explain_it_once_every_rank_has_been_killed(captured, job):
    diagnosis = stalls.diagnose(captured[0] / "-".join(job))
    assert stalls.misses(job[0], diagnosis) == []
    alone, others = diagnosis.findings[0].evidence[:2]
    assert alone.startswith("rank 1: ") and EXPECTED[job[0]].phrases[-1] in alone
    assert others.startswith("ranks 0,2-3: step 4, in the forward pass") and "waiting" in others
