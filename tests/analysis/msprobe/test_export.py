"""The export against the gradients themselves, in the form that scripts/check_msprobe.py checks."""

import csv
import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import distprobe
from distprobe.cli import main
from tests.analysis.compare.jobs import train
from tests.ranks import run_ranks


def lines(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def export(run, output):
    assert main(["export", str(run), "--format", "msprobe", "--output", str(output)]) == 0
    return output


def capture(root, gradients, level, **keys):
    """Export a step of a model whose parameters have these names and gradients."""
    model = nn.Module()
    for name, values in gradients.items():
        model.register_parameter(name, nn.Parameter(torch.zeros_like(values)))
    model.unused = nn.Parameter(torch.zeros(2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    keys = {"probes": {"grads": {"grad_level": level}}, "merge": False, **keys}
    with distprobe.attach(model, optimizer, run_dir=root / "run", **keys):
        sum((getattr(model, name) * values).sum() for name, values in gradients.items()).backward()
        optimizer.step()
    return export(root / "run", root / "dump") / "rank0"


W = torch.tensor([[-2.0, -1.0, 0.0, 0.5], [0.5, 1.0, 0.5, 1.5]])
MD5 = hashlib.md5(W.numpy().tobytes()).hexdigest()


@pytest.mark.parametrize(
    ("level", "header", "own"),
    [
        ("L0", "MD5,", f"{MD5},"),
        ("L1", "", ""),
        ("L2", '"(-inf, -1]","(-1, 0]","(0, 1]","(1, inf)",=0,', "0.25,0.125,0.5,0.125,0.125,"),
    ],
)
def test_each_level_has_msprobes_bytes(tmp_path, level, header, own):
    dump = capture(tmp_path, {"w": W}, level)
    expected = f'\ufeffparam_name,{header}max,min,norm,shape\r\nw,{own}1.5,-2.0,3.0,"[2, 4]"\r\n'
    assert (dump / "grad_summary_0.csv").read_bytes() == expected.encode()
    assert (dump / "step0").exists() == (level != "L0")
    if level != "L0":
        directions = np.load(dump / "step0/w.npy")
        assert (directions.dtype, directions.tolist()) == (bool, (W > 0).tolist())


def test_a_dump_path_of_another_job_is_refused_before_step_0(tmp_path):
    dump, config = capture(tmp_path, {"w": W}, "L1").parent, tmp_path / "config.json"
    config.write_text(json.dumps({"dump_path": str(dump), "grad_probe": {}}))
    keys = {"msprobe_config": config, "merge": False}
    with pytest.raises(distprobe.ConfigError, match="holds another job's files"):
        distprobe.attach(nn.Linear(1, 1), run_dir=tmp_path / "other", **keys)
    assert not (tmp_path / "other").exists()
    with distprobe.attach(nn.Linear(1, 1), run_dir=tmp_path / "run", **keys) as probe:
        assert probe.attempt == 1
    (dump / ".distprobe-msprobe.json").unlink()  # as if msprobe itself had written the folder
    with pytest.raises(distprobe.ConfigError, match="holds another job's files"):
        distprobe.attach(nn.Linear(1, 1), run_dir=tmp_path / "run", **keys)


def test_nan_is_in_no_interval_and_neither_it_nor_inf_is_hidden(tmp_path):
    gradients = {
        "nan": torch.tensor([torch.nan, 2.0]),
        "up": torch.tensor([torch.inf, 2.0]),
        "down": torch.tensor([-torch.inf, 2.0]),
        "wide": torch.full((4,), 60000.0, dtype=torch.float16),
        "edge": torch.tensor(0.1),
    }
    found = lines(capture(tmp_path, gradients, "L2", bounds=[0, 0.1]) / "grad_summary_0.csv")
    assert [[*line.values()] for line in found[:4]] == [
        ["nan", "0.0", "0.0", "0.5", "0.0", "nan", "nan", "nan", "[2]"],
        ["up", "0.0", "0.0", "1.0", "0.0", "inf", "2.0", "inf", "[2]"],
        ["down", "0.5", "0.0", "0.5", "0.0", "2.0", "-inf", "inf", "[2]"],
        ["wide", "0.0", "0.0", "1.0", "0.0", "60000.0", "60000.0", "120000.0", "[4]"],
    ]
    # 0.1 in float32 is above 0.1, and not above the bound in float32.
    assert (found[4]["(0, 0.1]"], found[4]["shape"]) == ("1.0", "[]")


def test_odd_names_stay_text_and_inside_the_folder(tmp_path, capsys):
    dump = capture(tmp_path, {"/tmp/w": W, "=w": W, "x" * 300: W}, "L1")
    assert sorted(path.name for path in (dump / "step0").iterdir()) == ["%2Ftmp%2Fw.npy", "=w.npy"]
    assert lines(dump / "grad_summary_0.csv")[1]["param_name"] == "'=w"
    assert "too long for a file" in capsys.readouterr().out
    comparison = distprobe.open_run(tmp_path / "run").compare(dump)
    assert (comparison.only_a, len(comparison.similarities)) == (("unused",), 3)


def test_the_summary_stands_in_for_shards_that_are_gone(tmp_path):
    before = (capture(tmp_path, {"w": W}, "L2") / "grad_summary_0.csv").read_bytes()
    shutil.rmtree(tmp_path / "run/shards")
    after = export(tmp_path / "run", tmp_path / "again")
    assert (after / "rank0/grad_summary_0.csv").read_bytes() == before


def _on_ranks(root):
    seen = {}
    for name, layout, grads in (
        ("ddp", "ddp", {"grad_level": "L0"}),
        ("sharded", "fsdp_tp", {"grad_level": "L2"}),
        ("no_md5", "fsdp_tp", {"grad_level": "L0"}),
        ("md5", "fsdp_tp", {"grad_level": "L0", "tensors": True}),
        ("piece", "fsdp", {"grad_level": "L1", "ranks": 1}),
    ):
        seen[name] = []
        train(root / name, layout=layout, n_steps=1, probes={"grads": grads}, gradients=seen[name])
    train(root / "config", layout="ddp", probes=None, msprobe_config=root / "config.json")
    return {name: steps[0] for name, steps in seen.items()} if dist.get_rank() == 0 else None


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    root = tmp_path_factory.mktemp("jobs")
    task = {"grad_level": "L2", "bounds": [0, 1.0]}
    task["param_list"] = ["head.bias", "module.embed.weight"]
    config = {"dump_path": str(root / "dump"), "rank": ["1-2"], "step": [1, 3], "grad_probe": task}
    (root / "config.json").write_text(json.dumps(config))
    return root, run_ranks(_on_ranks, 4, root)[0]


def test_the_config_leaves_msprobes_files_when_the_job_ends(jobs):
    dump = jobs[0] / "dump"
    files = {str(path.relative_to(dump)) for path in dump.glob("rank*/**/*.*")}
    names = ["module.embed.weight", "module.head.bias"]
    assert files == {
        f"rank{rank}/{file}"
        for rank in (1, 2)
        for step in (1, 3)
        for file in (f"grad_summary_{step}.csv", *(f"step{step}/{name}.npy" for name in names))
    }
    found = lines(dump / "rank2/grad_summary_3.csv")
    assert [line["param_name"] for line in found] == names
    assert [*found[0]][1:4] == ["(-inf, 0]", "(0, 1.0]", "(1.0, inf)"]


@pytest.mark.parametrize("job", ["ddp", "md5"])
def test_md5s_are_those_of_the_whole_gradients(jobs, tmp_path, job):
    root, seen = jobs
    found = lines(export(root / job, tmp_path) / "rank3/grad_summary_0.csv")
    assert [(line["param_name"], line["MD5"]) for line in found] == [
        (name, hashlib.md5(values.tobytes()).hexdigest()) for name, values in seen[job].items()
    ]


def test_a_sharded_model_gives_the_whole_tensors_figures_on_every_rank(jobs, tmp_path):
    root, seen = jobs
    dump = export(root / "sharded", tmp_path)
    for rank in (0, 3):
        found = lines(dump / f"rank{rank}/grad_summary_0.csv")
        assert [line["param_name"] for line in found] == [*seen["sharded"]]
        for line, values in zip(found, seen["sharded"].values(), strict=True):
            assert (float(line["max"]), float(line["min"])) == (values.max(), values.min())
            assert float(line["norm"]) == pytest.approx(np.linalg.norm(values.astype(float)))
            assert float(line["(0, 1]"]) == np.mean((values > 0) & (values <= 1))
            assert json.loads(line["shape"]) == [*values.shape]
            directions = np.load(dump / f"rank{rank}/step0/{line['param_name']}.npy")
            assert np.array_equal(directions, values > 0)


def test_what_shards_cannot_tell_is_empty_and_explained(jobs, tmp_path, capsys):
    found = lines(export(jobs[0] / "no_md5", tmp_path / "a") / "rank0/grad_summary_0.csv")
    assert {line["MD5"] for line in found} == {""}
    assert "has no MD5" in capsys.readouterr().out
    found = lines(export(jobs[0] / "piece", tmp_path / "b") / "rank1/grad_summary_0.csv")
    assert {line["norm"] for line in found} == {""}
    assert not list(tmp_path.glob("b/**/*.npy"))
    assert "needs every rank that holds a piece" in capsys.readouterr().out
