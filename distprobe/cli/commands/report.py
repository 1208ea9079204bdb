"""`distprobe report`: a run as one HTML file."""

import argparse
import os
import tempfile
from pathlib import Path

from distprobe.analysis.compare.runs import compare_runs
from distprobe.analysis.diagnose import Diagnosis, diagnose
from distprobe.analysis.export.places import check_outside_data
from distprobe.analysis.reader import Reader, read_run
from distprobe.analysis.report.page import Against, Contents, is_report, render
from distprobe.cli.output import say
from distprobe.cli.overview import describe
from distprobe.format.atomic import atomic_path
from distprobe.format.errors import ConfigError, InputError
from distprobe.format.wording import count, shell_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--against", metavar="B", help="add where and how fast it parts from run B")
    parser.add_argument(
        "--output", metavar="F", type=Path, help="the file to write; RUN/report.html by default"
    )


def _default_path(root: Path) -> Path:
    if os.access(root, os.W_OK):
        return root / "report.html"
    folder = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.mkdtemp(prefix="distprobe-"))
    return folder / f"{root.name}-report.html"


def _destination(opened: Reader, output: Path | None) -> Path:
    path = output.expanduser() if output else _default_path(opened.folder.root)
    path = path / "report.html" if path.is_dir() else path
    check_outside_data(opened.folder, path)
    # An empty file is what `mktemp` leaves.
    if path.exists() and not (path.is_file() and (not path.stat().st_size or is_report(path))):
        raise ConfigError(
            f"{path} exists and is not a distprobe report; move it, or choose another --output"
        )
    return path


def _names(ours: Path, theirs: Path) -> tuple[str, str]:
    """The shortest ends of two paths that tell them apart."""
    depths = range(1, max(len(ours.parts), len(theirs.parts)))
    depth = next((n for n in depths if ours.parts[-n:] != theirs.parts[-n:]), 1)
    return str(Path(*ours.parts[-depth:])), str(Path(*theirs.parts[-depth:]))


def _against(opened: Reader, other: Reader, name: str) -> Against:
    try:
        return Against(other, name, compare_runs(opened, other))
    except InputError as error:
        # The run's own pictures, and both losses, are still worth having.
        return Against(other, name, None, str(error))


def run(args: argparse.Namespace) -> int:
    opened = read_run(args.run)
    path = _destination(opened, args.output)
    name, against = opened.folder.root.name, None
    if args.against is not None:
        other = read_run(args.against)
        check_outside_data(other.folder, path)
        name, other_name = _names(opened.folder.root, other.folder.root)
        against = _against(opened, other, other_name)
    try:
        diagnosis, problem = diagnose(opened), ""
    except InputError as error:
        diagnosis, problem = Diagnosis((), ()), str(error)
    lines = list(dict.fromkeys(describe(opened, every_attempt=True)))
    page = render(Contents(opened, name, args.run, diagnosis, lines, against, problem))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path.resolve()) as temporary:
            temporary.write_bytes(page)
    except OSError as error:
        raise InputError(
            f"cannot write {path}: {error.strerror}; choose another --output"
        ) from None
    found = f"not diagnosed: {problem}" if problem else count(len(diagnosis.findings), "finding")
    say(f"wrote {shell_path(path)} ({len(page) / 1e6:.1f} MB, {found})")
    for failed in diagnosis.failed:
        say(f"the rule {failed.rule} could not run: {failed.error}", "yellow")
    if against and against.problem:
        say(f"not compared: {against.problem}", "yellow")
    return 0
