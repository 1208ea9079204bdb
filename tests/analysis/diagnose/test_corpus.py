"""A sample of the faults in harness/corpus/, with their twins. The script runs the rest."""

from dataclasses import replace

import pytest

from harness.corpus import scoring
from harness.corpus.case import CASES

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

SAMPLE = ["end_token_masked", "left_in_eval", "strict_false", "fully_masked_row"]
# The rules for these need a restart or two ranks, which the setup probe's own jobs do not have.
SAMPLE += ["resume_without_scheduler", "resume_without_optimizer", "shift_after_sharding"]
SAMPLE += ["gather_without_gradient"]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Maps each job to what it trained and to its findings."""
    root = tmp_path_factory.mktemp("corpus")
    names = [name + suffix for name in SAMPLE for suffix in ("", scoring.TWIN)]
    results = zip(names, scoring.run(names, root), strict=True)
    return {name: (result, scoring.findings(root, name)) for name, result in results}


@pytest.mark.parametrize("name", SAMPLE)
def test_a_reported_fault_changes_training_and_is_the_first_finding(jobs, name):
    (faulty, findings), (twin, accusations) = jobs[name], jobs[name + scoring.TWIN]
    assert scoring.change(faulty, twin) > scoring.LEAST_CHANGE
    assert CASES[name].misses(findings) == [], findings
    assert list(accusations) == []


@pytest.mark.parametrize(
    "wrong", [{"rule": "spike"}, {"message": "odd"}, {"step": 6}, {"name": "blocks.1"}]
)
def test_a_finding_with_another_cause_or_place_is_a_miss(jobs, wrong):
    right = jobs["fully_masked_row"][1][0]
    assert len(CASES["fully_masked_row"].misses([replace(right, **wrong), right])) == 1
