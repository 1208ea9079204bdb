"""A job whose kernel cannot run is told so, in the run too, and captures fewer steps."""

import json
import sys
import warnings
from collections import Counter

import torch

from distprobe.probe.step import ration
from tests.probe.jobs import Toy, attach, shards, train
from tests.ranks import run_ranks


def _without_a_kernel(run_dir):
    from distprobe.stats.cpu import compile as compiling
    from distprobe.stats.cpu import run

    sys.modules["numba"] = None
    compiling.compiled.cache_clear()
    run._job.cache_clear()
    ration.AT_FIRST = 30
    model = Toy()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with attach(model, optimizer, run_dir, "params"):
            train(model, optimizer, 30)
    return [str(warning.message) for warning in caught]


def test_steps_are_left_out_whole_and_the_run_says_why(tmp_path):
    [printed] = run_ranks(_without_a_kernel, 1, tmp_path, process_group=False)
    rows = Counter(row["step"] for row in shards(tmp_path, kind="param"))
    assert set(rows.values()) == {len(list(Toy().parameters()))}
    assert {0, 1} <= set(rows)
    assert max(rows) > 20
    assert sum(rows.values()) <= 30 + 30 * ration.EACH_STEP + rows[0]
    first_gap = min(set(range(30)) - set(rows))
    (record,) = tmp_path.rglob("rank-*.json")
    for texts in (printed, json.loads(record.read_text())["warnings"]):
        assert "did not compile" in texts[0]
        assert sum(f"from step {first_gap} on, most selected" in text for text in texts) == 1
