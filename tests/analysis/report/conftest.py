import pytest

from distprobe.cli import main
from tests.analysis.report.browsing import program
from tests.analysis.report.pages import HOSTILE, report, training_rows
from tests.analysis.runs import write_run

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def browser():
    path = program("chromium", "chromium", "chromium-browser")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS, timeout=300_000)


@pytest.fixture(scope="package")
def healthy(tmp_path_factory):
    return report(tmp_path_factory.mktemp("runs") / "healthy", training_rows(broken=False))


@pytest.fixture(scope="package")
def broken(healthy):
    """The broken run's report, against the healthy one."""
    path = healthy.parent.with_name("<i>broken")
    write_run(path, training_rows(broken=True), records={0: {"warnings": [HOSTILE]}})
    assert main(["report", str(path), "--against", str(healthy.parent)]) == 0
    return path / "report.html"
