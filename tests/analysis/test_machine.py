"""DuckDB's memory follows the process's limits, and it spills to a disk."""

import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from distprobe import open_run
from distprobe.analysis import machine
from distprobe.cli import main
from tests.analysis.runs import row, write_run

MB = 10**6
V1 = "36 30 0:31 {root} {place} rw shared:9 - cgroup cgroup rw,memory"
V2 = "36 30 0:31 {root} {place} rw - cgroup2 cgroup2 rw"


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("DISTPROBE_MEMORY", "SLURM_MEM_PER_NODE"):
        monkeypatch.delenv(name, raising=False)
    return write_run(tmp_path / "run", [row([1.0])]).root


def setting(run, name):
    return open_run(run).sql(f"SELECT current_setting('{name}')")[0][0].as_py()


def limit_mb(run):
    size, unit = setting(run, "memory_limit").split()
    return float(size) * {"MiB": 2**20, "GiB": 2**30}[unit] / MB


@pytest.mark.parametrize(
    ("mount", "root", "line", "files"),
    [
        (V2, "/", "0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 900 * MB}),
        (V2, "/", "0::/", {"memory.max": 4000 * MB, "memory.high": 900 * MB}),
        (V1, "/", "4:memory:/job", {"job/memory.limit_in_bytes": 900 * MB}),
        (V1, "/docker/a", "4:memory:/docker/a", {"memory.limit_in_bytes": 900 * MB}),
    ],
    ids=["v2, set above", "v2 container", "v1", "v1 container"],
)
def test_it_gets_half_of_what_is_free_in_the_control_group(
    run, tmp_path, monkeypatch, mount, root, line, files
):
    texts = {f"groups/{name}": str(value) for name, value in files.items()} | {
        "proc/mountinfo": mount.format(root=root, place=tmp_path / "groups"),
        "proc/cgroup": f"9:name=systemd:/elsewhere\n{line}",
        "proc/status": f"VmRSS:\t{100 * MB // 1024} kB",
    }
    for name, text in texts.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "PROC", tmp_path / "proc")
    assert limit_mb(run) == pytest.approx(400, abs=1)
    assert setting(run, "threads") == 1


def test_it_can_be_set(run, monkeypatch, capsys):
    monkeypatch.setenv("DISTPROBE_MEMORY", "0.3GB")
    assert limit_mb(run) == pytest.approx(300, abs=1)
    for text in ("lots", "1MB", "500"):
        monkeypatch.setenv("DISTPROBE_MEMORY", text)
        assert main(["show", str(run)]) == 2
        assert f"DISTPROBE_MEMORY is '{text}'; it takes a size" in capsys.readouterr().err


def test_a_query_that_cannot_spill_names_the_limit(run, monkeypatch, capsys):
    monkeypatch.setenv("DISTPROBE_MEMORY", "64MB")
    assert main(["query", str(run), "SELECT len(list(range)) FROM range(50000000)"]) == 2
    assert "DuckDB needs more than its 64 MB" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["-v 1800000", "-d 900000"])
def test_a_table_larger_than_ulimit_allows_spills(run, flag):
    table = "CREATE TEMP TABLE t AS SELECT range, repeat('x', 1000) || range FROM range(1800000)"
    command = [sys.executable, "-m", "distprobe", "query", run, f"{table}; SELECT count(*) FROM t"]
    limited = ["bash", "-c", f'ulimit {flag} && exec "$@"', "bash", *command]
    done = subprocess.run(limited, capture_output=True, text=True)
    assert "1,800,000" in done.stdout or "1800000" in done.stdout, done.stderr


def test_a_temporary_folder_in_memory_is_not_spilled_to(run, monkeypatch):
    def kind(path):
        return subprocess.check_output(["stat", "-f", "-c", "%T", path], text=True).strip()

    if not Path("/dev/shm").is_dir() or kind("/dev/shm") != "tmpfs":
        pytest.skip("this system has no /dev/shm in memory")
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    assert kind(Path(setting(run, "temp_directory")).parent) != "tmpfs"
