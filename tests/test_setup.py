"""scripts/setup.sh, in a copy of the checkout whose Python only logs how it was called."""

import shutil
import subprocess
from pathlib import Path

import pytest

PYTHON = """#!/bin/sh
echo "$*" >> calls
[ ! -e broken ]
"""


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "scripts").mkdir()
    shutil.copy(Path(__file__).parents[1] / "scripts/setup.sh", tmp_path / "scripts")
    (tmp_path / ".venv/bin").mkdir(parents=True)
    (tmp_path / ".venv/bin/python").write_text(PYTHON)
    (tmp_path / ".venv/bin/python").chmod(0o755)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).write_text(name)
    return tmp_path


def runs_pip(checkout, *extras):
    (checkout / "calls").write_text("")
    subprocess.run([checkout / "scripts/setup.sh", *extras], check=True)
    return "-m pip install" in (checkout / "calls").read_text()


def test_pip_runs_only_for_an_extra_that_is_new(checkout):
    asked = ["", "", "test", "test", "", "test,lint", "lint", "test"]
    assert [n for n, extras in enumerate(asked) if runs_pip(checkout, extras)] == [0, 2, 5]


@pytest.mark.parametrize("name", ["pyproject.toml", "constraints.txt"])
def test_a_changed_file_makes_pip_run_again_for_every_extra(checkout, name):
    assert runs_pip(checkout, "test,lint")
    (checkout / name).write_text("changed")
    asked = ["test", "test", "lint"]
    assert [runs_pip(checkout, extras) for extras in asked] == [True, False, True]


def test_an_install_that_failed_is_tried_again(checkout):
    (checkout / "broken").touch()
    with pytest.raises(subprocess.CalledProcessError):
        runs_pip(checkout)
    (checkout / "broken").unlink()
    assert runs_pip(checkout)
