"""`distprobe diagnose`: what went wrong in a run, root cause first."""

import argparse

from distprobe.analysis.diagnose import diagnose
from distprobe.analysis.reader import read_run
from distprobe.cli.diagnose_text import (
    add_threshold_flag,
    exit_status,
    print_diagnosis,
    read_thresholds,
)
from distprobe.cli.output import print_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    add_threshold_flag(parser)
    parser.add_argument(
        "--whole", action="store_true", help="check every step of a long run, not only new ones"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def run(args: argparse.Namespace) -> int:
    thresholds = read_thresholds(args)
    diagnosis = diagnose(read_run(args.run), thresholds, whole=args.whole or None)
    if args.json:
        print_json(diagnosis.as_json())
    else:
        print_diagnosis(diagnosis, args.run)
    return exit_status(diagnosis)
