"""`distprobe export`: a run in another tool's format."""

import argparse
from pathlib import Path

from distprobe.analysis.curves import MOST_STEPS
from distprobe.analysis.export import FORMATS, export_run
from distprobe.analysis.reader import read_run
from distprobe.cli.output import say
from distprobe.format.wording import count, shell_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("--format", required=True, metavar="F", help=", ".join(sorted(FORMATS)))
    parser.add_argument(
        "--output",
        required=True,
        metavar="DIR",
        type=Path,
        help="a folder; only an earlier export of this run is replaced in it",
    )
    parser.add_argument(
        "--max-steps",
        type=int,
        metavar="N",
        help=f"for tensorboard: thin a longer run to about so many steps ({MOST_STEPS})",
    )


def run(args: argparse.Namespace) -> int:
    opened, output = read_run(args.run), args.output.expanduser()
    exported = export_run(opened, args.format, output, args.max_steps)
    say(f"wrote {count(len(exported.files), 'file')} to {shell_path(output)}")
    for note in (*exported.notes, *opened.left_out()):
        say(note, "yellow")
    return 0
