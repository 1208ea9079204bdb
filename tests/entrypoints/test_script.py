"""A user's script under `distprobe.capture` behaves as it does under `python`."""

import json
import subprocess
import sys

import pandas as pd
import pytest

TRAINER = """
import atexit, json, os, pickle, sys
import hydra, torch
from sibling import WIDTH

class Net(torch.nn.Linear):
    pass

def report():
    import __main__
    pickle.dumps(Net(1, 1))
    facts = [sys.argv, sys.path[0], os.getcwd(), __name__, __file__, __package__]
    print("FACTS", json.dumps([*facts, __main__.Net is Net, seen]))

@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(config):
    seen.update(config)
    torch.manual_seed(0)
    model = Net(WIDTH, 1)
    optimizer = torch.optim.SGD(model.parameters(), config.lr)
    for _ in range(3):
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
    seen["weight"] = model.weight.tolist()

seen = {}
atexit.register(report)
if __name__ == "__main__":
    main()
    sys.exit(7)
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def captured(folder, *command):
    keys = ["+probe=grads", "run_dir=run", "merge=false"]
    return python(folder, "-m", "distprobe.capture", *keys, "--", *command)


@pytest.mark.parametrize("command", [["app/train.py"], ["-m", "app.train"]], ids=["file", "module"])
def test_a_script_that_uses_hydra_sees_what_python_shows_it(tmp_path, command):
    (tmp_path / "app/conf").mkdir(parents=True)
    (tmp_path / "app/conf/config.yaml").write_text("lr: 0.1\nnote: null")
    (tmp_path / "app/train.py").write_text(TRAINER)
    (tmp_path / ("sibling.py" if "-m" in command else "app/sibling.py")).write_text("WIDTH = 4")
    command = [*command, "--config-name", "config", "--", "lr=0.5", "note='a *b'"]
    plain, probed = python(tmp_path, *command), captured(tmp_path, *command)
    assert plain.returncode == probed.returncode == 7, probed.stderr
    facts = [
        json.loads(job.stdout.partition("FACTS")[2].splitlines()[0]) for job in (plain, probed)
    ]
    assert facts[0] == facts[1] and facts[1][-1]["lr"] == 0.5
    rows = pd.read_parquet(tmp_path / "run/shards").query("kind == 'grad' and name == 'weight'")
    assert dict(zip(rows.step, rows["mean"], strict=True)) == {0: 1, 1: 2, 2: 3}


@pytest.mark.parametrize(
    "source",
    ["def f():\n    open('missing')\nf()", "raise KeyboardInterrupt", "def f(:"],
    ids=["error", "interrupt", "syntax"],
)
def test_a_failing_script_keeps_its_traceback_and_exit_status(tmp_path, source):
    (tmp_path / "train.py").write_text(source)
    plain, probed = python(tmp_path, "train.py"), captured(tmp_path, "train.py")
    assert plain.returncode == probed.returncode != 0
    assert probed.stderr.endswith(plain.stderr) and "capture.py" not in probed.stderr
