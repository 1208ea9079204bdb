"""Keeps tests independent, and chooses those that `scripts/test.sh --quick` runs.

With `--quick`, a test is left out in three cases:

- It is marked `@pytest.mark.slow`, or its file says `pytestmark = pytest.mark.slow`. Mark any test
  that takes more than about a second.
- It is in tests/slow.txt, which gives the same mark to whole files and folders.
- It starts another process, such as real ranks or a job. It is skipped at that moment, so a test
  of that kind costs the quick loop nothing even if nobody marked it.
"""

import multiprocessing.process
import os
import runpy
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import pytest

# Files that take minutes. They start in this order, so that no worker idles long at the end.
LONGEST = [
    "tests/analysis/diagnose/test_jobs.py",
    "tests/entrypoints/test_run.py",
    "tests/entrypoints/test_torchrun.py",
    "tests/launch/test_slurm.py",
    "tests/test_docs.py",
]


def pytest_configure():
    # Trainers import wandb when it is installed. No test may reach its servers.
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    startup = Path(__file__).with_name("startup")
    runpy.run_path(str(startup / "sitecustomize.py"))
    paths = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(startup)]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")


def pytest_collection_modifyitems(config, items):
    lines = Path(__file__).with_name("slow.txt").read_text().splitlines()
    globs = [line for line in lines if line and not line.startswith("#")]
    for item in items:
        matching = [glob for glob in globs if fnmatchcase(item.nodeid, glob.lstrip("!") + "*")]
        if matching and not matching[-1].startswith("!"):
            item.add_marker(pytest.mark.slow)
    places = {config.rootpath / path: place for place, path in enumerate(LONGEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))
    if config.getoption("quick"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="module", autouse=True)
def _forget_compiled_code():
    """A probe leaves its hooks in place once the process has compiled anything."""
    yield
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()


@pytest.fixture(scope="module", autouse=True)
def _restore_the_environment():
    """Trainers set variables such as ACCELERATE_USE_CPU, which later files' jobs would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(scope="session", autouse=True)
def _start_no_job_when_quick(request):
    if not request.config.getoption("quick"):
        yield
        return
    start = subprocess.Popen.__init__

    def skip(*_):
        pytest.skip("starts another process, which --quick leaves out")

    def start_unless_python(self, args, *rest, **keys):
        # Libraries run small programs, such as `uname`, for their own purposes.
        if isinstance(args, list | tuple) and sys.executable in map(str, args):
            skip()
        start(self, args, *rest, **keys)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multiprocessing.process.BaseProcess, "start", skip)
        patch.setattr(subprocess.Popen, "__init__", start_unless_python)
        yield
