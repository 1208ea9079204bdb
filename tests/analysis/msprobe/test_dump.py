"""Comparing directions, with either side a run or a folder in msprobe's form."""

import csv
import hashlib
import json
import pickle

import numpy as np
import pytest

from distprobe import open_run
from distprobe.cli import main
from tests.analysis.compare.jobs import train


def write_dump(root, steps, ranks=(0,), level="L1"):
    """msprobe's files for each step's gradients, as under DDP."""
    for rank in ranks:
        for step, gradients in enumerate(steps):
            (folder := root / f"rank{rank}/step{step}").mkdir(parents=True)
            lines = [["param_name", *["MD5"] * (level == "L0"), "max", "min", "norm", "shape"]]
            for name, x in gradients.items():
                md5 = [hashlib.md5(x.tobytes()).hexdigest()] * (level == "L0")
                figures = map(float, (x.max(), x.min(), np.linalg.norm(x)))
                lines.append([f"module.{name}", *md5, *figures, [*x.shape]])
                if level != "L0":
                    np.save(folder / f"module.{name}.npy", x > 0)
            path = folder.parent / f"grad_summary_{step}.csv"
            with path.open("w", encoding="utf-8-sig", newline="") as file:
                csv.writer(file).writerows(lines)
    return root


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Two jobs whose data differs from step 1 on, each as a run and as a dump."""
    root, seen = tmp_path_factory.mktemp("jobs"), {"a": [], "b": []}
    for name, other_data_from in (("a", None), ("b", 1)):
        probes = {"grads": {"directions": True, "md5": True}}
        keys = {"other_data_from": other_data_from, "gradients": seen[name]}
        train(root / f"run_{name}", n_steps=2, probes=probes, **keys)
        write_dump(root / f"dump_{name}", seen[name], ranks=(0, 1))
    return root, seen


def compare(capsys, *args):
    status = main(["compare", *map(str, args), "--json"])
    out, err = capsys.readouterr()
    return status, err if status == 2 else json.loads(out)


@pytest.mark.parametrize(
    ("a", "b"), [("run_a", "run_b"), ("run_a", "dump_b"), ("dump_a", "run_b"), ("dump_a", "dump_b")]
)
def test_similarities_are_the_shares_of_equal_signs(jobs, tmp_path, capsys, a, b):
    root, seen = jobs
    status, found = compare(capsys, root / a, root / b, "--output", tmp_path)
    assert (status, found["first"]["step"], found["first"]["name"]) == (1, 1, "head.bias")
    ours, theirs = seen["a"][1], seen["b"][1]
    equal = {name: ((x > 0) == (theirs[name] > 0)).ravel() for name, x in ours.items()}
    prefix = "module." * (a == "dump_a")
    shares = {prefix + name: flags.mean() for name, flags in equal.items()}
    shares["summary"] = np.concatenate([*equal.values()]).mean()
    expected = ["\ufeffstep,0,1", *(f"{name},1.0,{share}" for name, share in shares.items())]
    assert (tmp_path / "similarities.csv").read_bytes().decode().split("\r\n") == [*expected, ""]
    assert found["similarities"][-1]["similarity"] == shares["summary"]


def test_the_text_shows_the_total(jobs, capsys):
    assert main(["compare", str(jobs[0] / "run_a"), str(jobs[0] / "dump_b/rank1")]) == 1
    assert "total, weighted by size  1.000000  0." in capsys.readouterr().out


def test_only_md5s_make_a_dump_identical(jobs, tmp_path):
    root, seen = jobs
    run = open_run(root / "run_a")
    assert run.compare(root / "dump_a").verdict == "close"
    assert run.compare(write_dump(tmp_path, seen["a"], level="L0")).verdict == "identical"


def test_directions_show_shards_in_the_wrong_order(jobs, tmp_path):
    root, seen = jobs
    swapped = seen["a"][0] | {"head.weight": np.roll(seen["a"][0]["head.weight"], 20, axis=0)}
    assert (
        open_run(root / "run_a").compare(write_dump(tmp_path, [swapped])).first.name
        == "head.weight"
    )


def test_one_rank_that_differs_is_found(jobs, tmp_path, capsys):
    root, seen = jobs
    write_dump(tmp_path, seen["a"], ranks=(0,))
    write_dump(tmp_path, seen["b"], ranks=(1,))
    assert compare(capsys, root / "dump_a", tmp_path)[1]["first"]["step"] == 1


def test_the_drift_of_msprobes_norm_on_a_large_tensor_is_no_difference(tmp_path, capsys):
    for name, norm in (("a", 100.0), ("b", 99.6)):
        (tmp_path / name).mkdir()
        text = f'param_name,max,min,norm,shape\nw,0.3,-0.3,{norm},"[50000, 1000]"\n'
        (tmp_path / name / "grad_summary_0.csv").write_text(text)
    assert compare(capsys, tmp_path / "a", tmp_path / "b")[1]["verdict"] == "close"


class _Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("file", "spoil", "message"),
    [
        ("step0/module.w.npy", lambda p: np.save(p, [_Touches(p.with_name("ran"))]), "damaged"),
        ("step0/module.w.npy", lambda p: p.write_bytes(pickle.dumps(1)), "damaged"),
        ("step0/module.w.npy", lambda p: p.write_bytes(p.read_bytes()[:-1]), "damaged"),
        ("step0/module.w.npy", lambda p: p.write_bytes(b""), "damaged"),
        ("step0/module.w.npy", lambda p: np.save(p, np.ones(5)), "expected bool [4]"),
        ("grad_summary_0.csv", lambda p: p.write_text(""), "no column 'param_name'"),
        (
            "grad_summary_0.csv",
            lambda p: p.write_bytes(p.read_bytes()[:-9]),
            "line 2: the line is cut",
        ),
        (
            "grad_summary_0.csv",
            lambda p: p.write_bytes(p.read_bytes().replace(b"[4]", b"4")),
            "shape",
        ),
    ],
)
def test_a_damaged_dump_is_refused_and_runs_no_code(tmp_path, capsys, file, spoil, message):
    a, b = (write_dump(tmp_path / name, [{"w": np.ones(4, np.float32)}]) for name in "ab")
    spoil(b / "rank0" / file)
    status, error = compare(capsys, a, b)
    assert (status, file in error, message in error) == (2, True, True)
    assert not (b / "rank0/step0/ran").exists()


def test_similarities_replace_earlier_ones_and_no_other_file(jobs, tmp_path, capsys):
    args = (jobs[0] / "dump_a", jobs[0] / "dump_a", "--output", tmp_path)
    assert [compare(capsys, *args)[0] for _ in range(2)] == [0, 0]
    (tmp_path / "similarities.csv").write_text("mine")
    assert "is in the way" in compare(capsys, *args)[1]
    assert (tmp_path / "similarities.csv").read_text() == "mine"
