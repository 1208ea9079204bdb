"""`distprobe verify`: is this checkpoint sound, and unchanged?"""

import argparse
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from distprobe.checkpoint.verify.verdict import Verdict, verify
from distprobe.cli.checkpoint_io import extent, labelled, warn
from distprobe.cli.output import print_json, say
from distprobe.format.wording import count, some

_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="[LABEL=]PATH", help="a checkpoint's file or folder")
    parser.add_argument("--manifest", type=Path, metavar="F", help="a JSON manifest to hold it to")
    parser.add_argument("--all", action="store_true", help=f"list over {_SHOWN} problems of a kind")
    parser.add_argument("--strict", action="store_true", help="also fail if a file is unchecked")
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def _print(verdict: Verdict, manifest: Path | None, everything: bool) -> None:
    say(f"{verdict.record.label}: {extent(verdict.record)}", "bold")
    totals, shown = Counter(problem.problem for problem in verdict.problems), Counter[str]()
    for problem in verdict.problems:
        shown[problem.problem] += 1
        if everything or shown[problem.problem] <= _SHOWN:
            style = "red" if problem.severity == "error" else "yellow"
            say(f"{problem.severity:7}  {problem.problem}  {problem}", style)
        elif shown[problem.problem] == _SHOWN + 1:
            more = totals[problem.problem] - _SHOWN
            say(f"{'':7}  {problem.problem}  and {more:,} more; --all lists them")
    errors = sum(problem.severity == "error" for problem in verdict.problems)
    unread = some(verdict.unchecked, 5)
    unchanged = f", and unchanged since {manifest}" if manifest else ""
    if errors:
        say(
            f"failed: {count(errors, 'problem')}" + f"; unchecked: {unread}" * bool(unread),
            "bold red",
        )
    elif unread:
        rest = "no fault found in the rest" if verdict.record.tensors else "no tensor was read"
        say(f"unchecked: {unread}; {rest}{unchanged}", "bold yellow")
    else:
        warned = f", with {count(len(verdict.problems), 'warning')}" if verdict.problems else ""
        say(f"ok: no fault found{unchanged}{warned}", "bold green")


def run(args: argparse.Namespace) -> int:
    manifest = args.manifest and args.manifest.expanduser()
    verdict = verify(*labelled(args.path), manifest)
    warn(verdict.notes)
    ok = verdict.ok and not (args.strict and verdict.unchecked)
    if args.json:
        problems = [asdict(problem) for problem in verdict.problems]
        print_json(
            {"ok": ok, "unchecked": verdict.unchecked, "problems": problems, "notes": verdict.notes}
        )
    else:
        _print(verdict, manifest, args.all)
    return int(not ok)
