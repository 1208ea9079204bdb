"""A version 1 run, made by the probe on two ranks, which every release must read.

Attempt 0 runs steps 0-2 under FSDP and saves after step 1. Attempt 1 runs steps 2-4 under DDP,
from the initial weights. Rank 1 has a bias changed before step 3, and a NaN in its batch at step 4.
"""

import re
import shutil
from dataclasses import fields
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors.numpy import load_file

from distprobe import open_run
from distprobe.cli import main
from distprobe.format.attempts import AttemptRecord, RankRecord
from distprobe.format.schema import CHECKPOINTS, SHARDS, SUMMARY
from tests.analysis.runs import MOMENTS

FROZEN = Path(__file__).with_name("run_v1")
DOCS = Path(__file__).parents[2] / "docs"
RECIPES = re.findall(
    r"^#+ ([^\n]+)\n[^#]*?```(sql|python)\n(.*?)```",
    (DOCS / "queries.md").read_text("utf-8"),
    re.M | re.S,
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A copy, merged afresh."""
    root = shutil.copytree(FROZEN, tmp_path_factory.mktemp("job") / "runs/latest")
    (root / "summary.parquet").unlink()
    return open_run(root)


def test_its_shards_still_merge_into_its_summary(run):
    frozen = pq.read_table(FROZEN / "summary.parquet")
    merged = run.summary().select(frozen.column_names).to_pylist()
    for found, row in zip(merged, frozen.to_pylist(), strict=True):
        for name, value in row.items():
            # The format fixes no order of summation, so a moment's last bits are free.
            same = pytest.approx(value, rel=1e-12, abs=0) if value and name in MOMENTS else value
            assert found[name] == same, name


def test_its_sharded_weights_add_up_to_those_in_its_checkpoint(run):
    weights = load_file(FROZEN / "checkpoints/step-2.safetensors")
    rows = run.summary(kind="param", attempt=0, step=2).to_pylist()
    norms = {name: np.linalg.norm(values.astype(float)) for name, values in weights.items()}
    assert {row["name"]: row["l2"] for row in rows} == pytest.approx(norms, rel=1e-6)
    assert run.checkpoints()["matches_live"].to_pylist() == [True] * len(weights)


def test_whole_tensors_of_version_1_still_join(tmp_path):
    """A 3 x 4 weight that counts up from -5, sharded over two ranks, and its gradient's signs."""
    run = open_run(shutil.copytree(FROZEN.with_name("tensors_v1"), tmp_path / "run"))
    weight = run.tensor("weight", step=0, kind="param")
    assert weight.tolist() == (np.arange(12).reshape(3, 4) - 5).tolist()
    assert run.tensor("weight", step=0, directions=True).tolist() == [[True, False] * 2] * 3


def test_it_shows_without_its_shards(tmp_path, capsys):
    shutil.copytree(FROZEN, tmp_path / "run", ignore=shutil.ignore_patterns("shards"))
    assert main(["show", str(tmp_path / "run")]) == 0
    text = capsys.readouterr().out
    assert "first at step 4, input model" in text
    assert "step-2.safetensors matches the live weights" in text
    assert "lost" not in text


@pytest.mark.parametrize(("change", "message"), [("bit", "DIFFERS"), ("cut", "damaged")])
def test_merge_exits_1_once_its_checkpoint_has_changed(tmp_path, capsys, change, message):
    root = shutil.copytree(FROZEN, tmp_path / "run")
    path = root / "checkpoints/step-2.safetensors"
    *data, last = path.read_bytes()
    path.write_bytes(bytes([*data, last ^ 1] if change == "bit" else data))
    assert main(["merge", str(root)]) == 1
    assert message in capsys.readouterr().out


# Each recipe's answer on this run, from how the run was made.
ANSWERS = {
    "Loss by step": {"step": [0, 1, 2, 3, 4], "n_nan": [0, 0, 0, 0, 1]},
    "Global gradient norm": {"step": [0, 1, 2, 3]},
    "Where a NaN began": {"step": [4, 4], "rank": [1, 0], "kind": ["input", "grad"]},
    "Replicas that differ": {"name": ["layers.1.bias"], "since": [3], "odd_ranks": [[0, 1]]},
    "How far a restart is from the run that it repeats": {"identical": [False] * 4},
    "The last thing that each rank did": {"step": [2, 2, 4, 4]},
    "Checkpoints against the live weights": {"tensors": [4], "matching": [4]},
}


@pytest.mark.parametrize(("title", "language", "code"), RECIPES, ids=[r[0] for r in RECIPES])
def test_each_recipe_in_the_cookbook_runs(run, monkeypatch, capsys, title, language, code):
    if language == "sql":
        found, answer = run.sql(code), ANSWERS.get(title, {})
        assert len(found) and found.drop_null()
        assert {name: found[name].to_pylist() for name in answer} == answer
    else:
        monkeypatch.chdir(run.path.parents[1])
        exec(code, {})
        assert re.search(r"layers\.0|activation", capsys.readouterr().out)


def test_no_recipe_escapes_the_test():
    assert len(RECIPES) == (DOCS / "queries.md").read_text("utf-8").count("```") // 2
    assert set(ANSWERS) <= {title for title, *_ in RECIPES}


def test_the_format_page_names_every_column_and_field():
    names = {*SHARDS.names, *SUMMARY.names, *CHECKPOINTS.names}
    names |= {field.name for record in (AttemptRecord, RankRecord) for field in fields(record)}
    assert names - set(re.findall(r"`(\w+)`", (DOCS / "format.md").read_text("utf-8"))) == set()
