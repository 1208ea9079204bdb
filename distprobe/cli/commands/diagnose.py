"""`distprobe diagnose`: what went wrong in a run, root cause first."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Iterable

from distprobe.analysis.diagnose import THRESHOLDS, Diagnosis, Finding, check_thresholds, diagnose
from distprobe.analysis.diagnose.findings import NO_ROWS_YET
from distprobe.analysis.reader import read_run
from distprobe.cli.output import WIDTH, print_json, printable, say
from distprobe.format.errors import ConfigError
from distprobe.format.wording import count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder")
    defaults = ", ".join(f"{key}={value:g}" for key, value in THRESHOLDS.items())
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="RULE.KEY=VALUE",
        help=f"change a threshold; may be repeated. The defaults are {defaults}",
    )
    parser.add_argument(
        "--whole", action="store_true", help="check every step of a long run, not only new ones"
    )
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")


def _thresholds(settings: list[str]) -> dict[str, float]:
    for setting in settings:
        if "=" not in setting:
            raise ConfigError(f"--set {setting!r} has no value; write it as in spike.factor=10")
    return check_thresholds(dict(setting.split("=", 1) for setting in settings))


def _print_under(label: str, lines: Iterable[str]) -> None:
    for line in lines:
        # Names are never broken, so that they can be copied.
        for piece in textwrap.wrap(
            printable(line),
            WIDTH - 12,
            subsequent_indent="  ",
            break_long_words=False,
            break_on_hyphens=False,
        ):
            say(f"  {label:<9} {piece}")
            label = ""


def _headline(finding: Finding) -> str:
    attempt = f" of attempt {finding.attempt}" if finding.attempt else ""
    when = "" if finding.step is None else f" at step {finding.step}{attempt}"
    return f"{finding.rule}{when}: {finding.message}"


def _print(diagnosis: Diagnosis, path: str) -> None:
    for finding in diagnosis.findings:
        style = "bold red" if finding.severity == "error" else "bold yellow"
        say(f"{finding.severity} {_headline(finding)}", style)
        _print_under("evidence", finding.evidence)
        _print_under("then", map(_headline, finding.consequences))
        _print_under("likely", finding.causes)
        say(f"  {'look':<9} {finding.command(path)}")
        say()
    errors = sum(finding.severity == "error" for finding in diagnosis.findings)
    totals = f"{count(errors, 'error')}, {count(len(diagnosis.findings) - errors, 'warning')}"
    if diagnosis.failed:
        failures = count(len(diagnosis.failed), "rule")
        say(f"incomplete: {failures} could not run; the others found {totals}", "bold red")
        _print_under("failed", (f"{each.rule}: {each.error}" for each in diagnosis.failed))
    elif diagnosis.findings:
        say(totals, "bold")
    elif not diagnosis.nothing_captured:
        say("nothing to check" if NO_ROWS_YET in diagnosis.notes else "no findings", "bold")
    if diagnosis.nothing_captured:
        say("nothing was captured, so no tensor was checked", "bold red")
        _print_under("why", [diagnosis.nothing_captured])
        return
    _print_under("note", diagnosis.notes)
    rules = defaultdict(list)
    for skipped in diagnosis.skipped:
        if not skipped.error:
            rules[skipped.needs].append(skipped.rule)
    _print_under("skipped", (f"{', '.join(names)}: needs {k}" for k, names in rules.items()))


def run(args: argparse.Namespace) -> int:
    thresholds = _thresholds(args.set)
    diagnosis = diagnose(read_run(args.run), thresholds, whole=args.whole or None)
    if args.json:
        print_json(diagnosis.as_json())
    else:
        _print(diagnosis, args.run)
    if any(finding.severity == "error" for finding in diagnosis.findings):
        return 1
    return 0 if diagnosis.ok else 2
