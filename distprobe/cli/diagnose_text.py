"""What `diagnose` and `watch` share: thresholds, a diagnosis as text, and the exit status."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from distprobe.analysis.diagnose import THRESHOLDS, Diagnosis, Finding, check_thresholds
from distprobe.analysis.diagnose.findings import NO_ROWS_YET
from distprobe.cli.output import WIDTH, printable, say
from distprobe.format.errors import ConfigError
from distprobe.format.wording import count


def add_threshold_flag(parser: argparse.ArgumentParser) -> None:
    defaults = ", ".join(f"{key}={value:g}" for key, value in THRESHOLDS.items())
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="RULE.KEY=VALUE",
        help=f"change a threshold; may be repeated. The defaults are {defaults}",
    )


def read_thresholds(args: argparse.Namespace) -> dict[str, float]:
    for setting in args.set:
        if "=" not in setting:
            raise ConfigError(f"--set {setting!r} has no value; write it as in spike.factor=10")
    return check_thresholds(dict(setting.split("=", 1) for setting in args.set))


def exit_status(diagnosis: Diagnosis) -> int:
    if any(finding.severity == "error" for finding in diagnosis.findings):
        return 1
    return 0 if diagnosis.ok else 2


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


def headline(finding: Finding) -> str:
    attempt = f" of attempt {finding.attempt}" if finding.attempt else ""
    when = "" if finding.step is None else f" at step {finding.step}{attempt}"
    return f"{finding.rule}{when}: {finding.message}"


def style_of(finding: Finding) -> str:
    return "bold red" if finding.severity == "error" else "bold yellow"


def _details(finding: Finding) -> dict[str, Iterable[str]]:
    then = map(headline, finding.consequences)
    return {"evidence": finding.evidence, "then": then, "likely": finding.causes}


def as_text(finding: Finding, path: str | Path) -> str:
    """A finding as unwrapped lines, for another tool to show."""
    details = _details(finding) | {"look": [finding.command(path)]}
    details["capture"] = [finding.capture] if finding.capture else []
    lines = [f"{label}: {line}" for label, own in details.items() for line in own]
    return "\n".join(map(printable, [f"{finding.severity} {headline(finding)}", *lines]))


def print_finding(finding: Finding, path: str) -> None:
    say(f"{finding.severity} {headline(finding)}", style_of(finding))
    for label, lines in _details(finding).items():
        _print_under(label, lines)
    say(f"  {'look':<9} {finding.command(path)}")
    if finding.capture:
        say(f"  {'capture':<9} {printable(finding.capture)}")
    say()


def no_findings(diagnosis: Diagnosis) -> str:
    """What to say of a diagnosis that has none."""
    if diagnosis.nothing_captured or NO_ROWS_YET in diagnosis.notes:
        return "nothing to check"
    return "none from the rules that ran" if diagnosis.failed else "no findings"


def print_diagnosis(diagnosis: Diagnosis, path: str) -> None:
    for finding in diagnosis.findings:
        print_finding(finding, path)
    errors = sum(finding.severity == "error" for finding in diagnosis.findings)
    totals = f"{count(errors, 'error')}, {count(len(diagnosis.findings) - errors, 'warning')}"
    if diagnosis.failed:
        failures = count(len(diagnosis.failed), "rule")
        say(f"incomplete: {failures} could not run; the others found {totals}", "bold red")
        _print_under("failed", (f"{each.rule}: {each.error}" for each in diagnosis.failed))
    elif diagnosis.findings:
        say(totals, "bold")
    elif not diagnosis.nothing_captured:
        say(no_findings(diagnosis), "bold")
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
