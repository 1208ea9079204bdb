"""Runs the tests and benchmarks that need a GPU, and prints one table of their results.

    scripts/gpu_check.sh [--device cuda] [--only PART ...] [--logs FOLDER]

It exits 1 if a test fails or a part cannot run. A missed target is shown, and is no failure, since
the targets were set for an H100.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[1]
# Each part's tests, and what they show.
TESTS = {
    "kernel": (
        [f"tests/stats/test_{name}.py" for name in ("gpu", "values", "splits", "hashes")],
        "the kernel's rows equal NumPy's",
    ),
    "training": (
        ["tests/gpu/test_training.py"],
        "the same bits under autocast, GradScaler, compile, CUDA graphs, DDP and FSDP2",
    ),
    "safety": (
        ["tests/gpu/test_safety.py"],
        "a device-side assert, a stuck stream, graph capture, no host sync, the memory budget",
    ),
    "setup": (["tests/gpu/test_setup.py"], "faults in a job's set-up, with no host sync"),
    "culprits": (["tests/gpu/test_culprits.py"], "preflight, operators and samples keep the bits"),
    "progress": (
        ["tests/gpu/test_timing.py", "tests/gpu/test_stalls.py"],
        "phase times, device memory and stalls",
    ),
}
# Each benchmark's script and arguments, and how a row of its table becomes a check and a result.
BENCHMARKS = {
    "speed": (["bench_kernel.py"], "{0}", "{4} the time of {2}", 5),
    "launches": (["bench_gpu_cost.py", "launches"], "{0}", "{1}", 2),
    "job": (["bench_gpu_job.py"], "Llama: {0}", "{1} {2} {3}", None),
}
# With a CPU, the benchmarks only show that they run.
SMALL = {
    "speed": ["--elements", "65536", "--rounds", "1"],
    "job": ["--layers", "1", "--width", "16", "--tokens", "16", "--steps", "1"],
}

Row = tuple[str, str, str]  # the check, its result, and a verdict


def run(command: list[str], log: Path, device: str) -> int:
    environment = os.environ | {"DISTPROBE_TEST_DEVICE": device, "OMP_NUM_THREADS": "1"}
    with log.open("w") as output:
        keys = {"stdout": output, "stderr": subprocess.STDOUT, "cwd": ROOT, "env": environment}
        return subprocess.run([sys.executable, *command], **keys).returncode


def test_rows(parts: list[str], device: str, logs: Path) -> Iterator[Row]:
    """The parts' tests run side by side, since most of their time goes to compiling."""
    report, workers = logs / "tests.xml", min(os.cpu_count() or 1, 14)
    report.unlink(missing_ok=True)
    files = [file for part in parts for file in TESTS[part][0]]
    options = ["-q", "-p", "no:cacheprovider", f"--junitxml={report}", f"--numprocesses={workers}"]
    run(["-m", "pytest", *options, *files], logs / "tests.log", device)
    cases = list(ElementTree.parse(report).iter("testcase")) if report.exists() else []
    for part in parts:
        modules = [file.removesuffix(".py").replace("/", ".") for file in TESTS[part][0]]
        # A file that cannot be imported is reported with its module as the name.
        own = [case for case in cases if (case.get("classname") or case.get("name")) in modules]
        counts = Counter(outcome(case) for case in own)
        result = ", ".join(f"{number} {name}" for name, number in sorted(counts.items()))
        verdict = (
            "FAILED" if counts["failed"] or not own else "ok" if counts["passed"] else "not run"
        )
        yield TESTS[part][1], result or "pytest did not run them", verdict
        for case in own:
            if outcome(case) == "failed":
                yield f"`{case.get('name')}`", "see tests.log", "FAILED"


def outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    return "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"


def benchmark_rows(part: str, device: str, logs: Path) -> Iterator[Row]:
    (script, *arguments), check, result, target = BENCHMARKS[part]
    arguments += SMALL.get(part, []) if device == "cpu" else []
    log = logs / f"{part}.log"
    status = run([f"scripts/{script}", *arguments, "--device", device], log, device)
    lines = [line for line in log.read_text().splitlines() if line.startswith("|")]
    for line in lines[2:]:
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        verdict = f"target {cells[target]}" if target and cells[target] else ""
        yield check.format(*cells), result.format(*cells).strip(), verdict
    if status or not lines:
        yield script, f"see {log.name}", "FAILED"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=[*TESTS, *BENCHMARKS], metavar="PART")
    parser.add_argument("--logs", type=Path, help="default: a new temporary folder")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        parser.error("torch sees no GPU here; --device cpu checks this script alone")
    logs = (args.logs or Path(tempfile.mkdtemp(prefix="gpu-check-"))).resolve()
    logs.mkdir(parents=True, exist_ok=True)
    chosen, start = args.only or [*TESTS, *BENCHMARKS], time.monotonic()
    hardware = torch.cuda.get_device_name(args.device) if on_gpu else "No GPU"
    versions = ", ".join(f"{name} {version(name)}" for name in ("distprobe", "torch", "triton"))
    print(f"{hardware}, Python {platform.python_version()}, {versions}\n")
    print("| check | result | |\n|---|---|---|", flush=True)
    tests = [part for part in chosen if part in TESTS]
    sources = [test_rows(tests, args.device, logs)] if tests else []
    sources += [benchmark_rows(part, args.device, logs) for part in chosen if part in BENCHMARKS]
    failed = False
    for source in sources:
        for row in source:
            print("|", " | ".join(row), "|", flush=True)
            failed |= row[2] == "FAILED"
    print(f"\nThat took {time.monotonic() - start:.0f} s. The logs are in {logs}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
