"""Runs the benchmarks behind the figures in docs/, and prints their tables.

    python scripts/benchmark.py                        # all of them
    python scripts/benchmark.py kernel jobs --device cuda

It needs an otherwise idle machine. `peers` installs four packages, and `merge` and `checkpoint`
each write several GB to the temporary folder.
"""

import argparse
import os
import platform
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

SCRIPTS = Path(__file__).resolve().parent


def parts(device: str, cache: str | None) -> dict[str, list[list[str]]]:
    """The commands of each part: a script, and its arguments."""
    on_device = ["--device", device, "--check"]
    models = [["--model", model, *on_device] for model in ("gpt", "small")]
    kept = ["--cache", cache] if cache else []
    return {
        "kernel": [["bench_kernel.py", *on_device]],
        "gpu-cost": [["bench_gpu_cost.py", *on_device]],
        "health": [["bench_job.py", "overhead", "--model", "llama", *on_device]],
        "jobs": [["bench_job.py", "overhead", *model] for model in models],
        "memory": [["bench_job.py", "memory", *on_device]],
        "peers": [["bench_job.py", "peers", *model, *kept] for model in models],
        "merge": [
            ["bench_merge.py"],
            ["bench_merge.py", "--layout", "ddp", "--local-grads"],
        ],
        "monitor": [["bench_monitor.py", table, "--check"] for table in ("disk", "long")],
        "stalls": [["bench_stalls.py", "--check"]],
        "look": [["bench_look.py"]],
        "compare": [["bench_compare.py", "scale"]],
        "checkpoint": [["bench_manifest.py"]],
        "report": [["bench_report.py"]],
    }


def hardware() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return (
        f"{named[1] if named else platform.machine()}, {os.cpu_count()} cores, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )


def main() -> int:
    names = list(parts("cpu", None))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(names)} (default: all)")
    parser.add_argument("--device", default="cpu", help="for the kernel and the jobs")
    parser.add_argument("--cache", help="where bench_job.py installs the peers")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in names]:
        parser.error(f"there is no part {unknown[0]!r}; choose from {', '.join(names)}")
    print(hardware())
    failed = []
    for name in args.parts or names:
        for script, *arguments in parts(args.device, args.cache)[name]:
            line = shlex.join(["python", f"scripts/{script}", *arguments])
            print(f"\n## {line}\n", flush=True)
            if subprocess.run([sys.executable, SCRIPTS / script, *arguments]).returncode:
                failed.append(line)
    if failed:
        print("\nThese failed, or missed a target:", *failed, sep="\n    ")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
