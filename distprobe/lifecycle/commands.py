"""Runs `distprobe merge` and its like for a job that has ended, in a process of their own.

DuckDB's threads and memory then stay out of the job.
"""

import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from distprobe.format.attempts import RankRecord
from distprobe.format.folder import RunFolder
from distprobe.format.wording import as_argument

# `python -m distprobe` would put the working folder first on the path, where a checkpoint or a
# data set may have a file named like a standard module.
_PROGRAM = """
import sys
sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]
from distprobe.cli import main
sys.exit(main())
"""


def closing_commands(
    folder: RunFolder, *, finished: bool, merge: bool, msprobe_dump: str | Path | None
) -> list[list[str]]:
    """The arguments of each `distprobe` command that should follow the job."""
    run = str(folder.root)
    commands = [["merge" if finished else "diagnose", run]] if merge else []
    if msprobe_dump is not None:
        commands.append(["export", run, "--format", "msprobe", "--output", str(msprobe_dump)])
    return commands


def claim_closing(folder: RunFolder, ranks: Sequence[RankRecord]) -> bool:
    """True for exactly one caller, once all of an attempt's `ranks` have ended."""
    if not ranks or any(rank.status == "running" for rank in ranks):
        return False
    try:
        # Ranks that finish together all find the others done. One of them gets this file.
        (folder.attempt(ranks[0].attempt) / f".merged-{len(ranks)}").touch(exist_ok=False)
    except OSError:
        return False
    return True


def _environment() -> dict[str, str]:
    """This process's environment, with nothing on PYTHONPATH that leads to the working folder."""
    paths = [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    kept = [path for path in paths if path.is_absolute() and as_argument(path.resolve()) != "."]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, kept))}


def run_command(arguments: Sequence[str], stream: int, timeout: float | None = None) -> bool:
    """Run one command, printing to the file descriptor `stream`. False if it ran out of time."""
    with suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()
    command = [sys.executable, "-c", _PROGRAM, str(Path(__file__).parents[2]), *arguments]
    try:
        subprocess.run(command, stdout=stream, env=_environment(), timeout=timeout, check=False)
    except subprocess.TimeoutExpired:
        return False
    return True


def print_commands(commands: Sequence[Sequence[str]], reason: str = "") -> None:
    """Tell the user what to run."""
    for name, run, *flags in commands:
        line = shlex.join([name, as_argument(run), *flags])
        print(f"distprobe: {reason}next, run: distprobe {line}", file=sys.stderr)
