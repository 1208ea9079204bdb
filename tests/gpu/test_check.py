"""The logic of scripts/gpu_check.sh, with no GPU."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def check():
    spec = importlib.util.spec_from_file_location("gpu_check", SCRIPTS / "gpu_check.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_each_outcome_of_a_test_gets_its_verdict_and_a_failure_the_status(
    check, tmp_path, monkeypatch, capsys
):
    sources = {
        "good": "import os\ndef test_a(): assert os.environ['DISTPROBE_TEST_DEVICE'] == 'cpu'",
        "bad": "def test_a(): pass\ndef test_b(): assert 0",
        "idle": "import pytest\ndef test_a(): pytest.skip()",
        "broken": "import nothing_of_the_kind",
    }
    for name, source in sources.items():
        (tmp_path / f"test_{name}.py").write_text(source)
    monkeypatch.setattr(check, "ROOT", tmp_path)
    monkeypatch.setattr(check, "TESTS", {name: ([f"test_{name}.py"], name) for name in sources})
    monkeypatch.setattr(sys, "argv", ["", "--device=cpu", f"--logs={tmp_path}", "--only", *sources])
    assert check.main() == 1
    table = capsys.readouterr().out.splitlines()
    assert table[4:8] == [
        "| good | 1 passed | ok |",
        "| bad | 1 failed, 1 passed | FAILED |",
        "| `test_b` | see tests.log | FAILED |",
        "| idle | 1 skipped | not run |",
    ]
    assert table[8].startswith("| broken |") and table[8].endswith("| FAILED |")


def test_every_file_of_gpu_tests_is_in_a_part(check):
    listed = {file for files, _ in check.TESTS.values() for file in files}
    found = {f"tests/gpu/{path.name}" for path in Path(__file__).parent.glob("test_*.py")}
    assert found - listed == {"tests/gpu/test_check.py"}
    assert all((check.ROOT / file).is_file() for file in listed)


def test_a_benchmarks_table_joins_the_report(tmp_path):
    command = [SCRIPTS / "gpu_check.sh", "--device=cpu", f"--logs={tmp_path}", "--only", "speed"]
    done = subprocess.run(
        command, env=os.environ | {"PYTHON": sys.executable}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    own = next(line for line in (tmp_path / "speed.log").read_text().splitlines() if "bf16" in line)
    ratio = own.split("|")[5].strip()
    assert f"| full row, bf16 | {ratio} the time of `torch.sum` of fp32 | target 6x" in done.stdout
