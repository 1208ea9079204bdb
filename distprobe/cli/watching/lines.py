"""`watch` for a pipe or a log file: a line for each change, as text or as JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from distprobe.analysis.diagnose import Diagnosis, Finding
from distprobe.analysis.follow import Look
from distprobe.cli.diagnose_text import print_diagnosis, print_finding
from distprobe.cli.output import jsonable, say
from distprobe.cli.watching.progress import Progress, rank_states
from distprobe.format.wording import as_argument

# While nothing but the step changes, there are at least so many seconds between lines.
_QUIET = 10.0


def finding_json(finding: Finding, root: Path) -> dict[str, Any]:
    """A finding as `diagnose --json` has it, with what a message about it needs."""
    return finding.as_json() | {"run": str(root), "command": finding.command(root)}


class Lines:
    """Plain lines, each of which starts with the time."""

    def __init__(self) -> None:
        self._said: tuple[object, ...] = ()
        self._said_at = -_QUIET

    def _say(self, text: str) -> None:
        say(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
        sys.stdout.flush()

    def waiting(self, text: str) -> None:
        self._say(text)

    def warning(self, text: str) -> None:
        self._say(f"note: {text}")

    def finding(self, finding: Finding, root: Path) -> None:
        print_finding(finding, as_argument(root))
        sys.stdout.flush()

    def progress(self, look: Look, progress: Progress) -> None:
        now = (look.attempt, look.states, look.step, progress.loss.step, progress.grad_norm.step)
        pressing = now[:2] != self._said[:2] or look.new_findings or not look.is_live
        if now != self._said and (pressing or time.monotonic() - self._said_at >= _QUIET):
            self._said, self._said_at = now, time.monotonic()
            self._progress(look, progress)

    def _progress(self, look: Look, progress: Progress) -> None:
        parts = ["no step yet" if look.step is None else f"step {look.step}"]
        parts[0] += f" of attempt {look.attempt}" if look.attempt else ""
        for name, curve in (("loss", progress.loss), ("grad norm", progress.grad_norm)):
            if curve.step is not None:
                parts.append(f"{name} {curve}" + f" at {curve.step}" * (curve.step != look.step))
        self._say(", ".join([*parts, *(text for text, _ in rank_states(look))]))

    def close(self) -> None:
        pass

    def end(self, diagnosis: Diagnosis, root: Path, status: int) -> None:
        self._say("the job has ended, and this is its diagnosis")
        print_diagnosis(diagnosis, as_argument(root))


class JsonLines(Lines):
    """One JSON object a line, whose `event` says what it is."""

    def _print(self, event: str, **fields: Any) -> None:
        line = jsonable({"event": event, "time": round(time.time(), 3), **fields})
        print(json.dumps(line, allow_nan=False), flush=True)

    def waiting(self, text: str) -> None:
        self._print("waiting", message=text)

    def warning(self, text: str) -> None:
        self._print("note", message=text)

    def finding(self, finding: Finding, root: Path) -> None:
        self._print("finding", **finding_json(finding, root))

    def _progress(self, look: Look, progress: Progress) -> None:
        fields: dict[str, Any] = {"attempt": look.attempt, "step": look.step}
        for name, curve in (("loss", progress.loss), ("grad_norm", progress.grad_norm)):
            fields |= {name: curve.value, f"{name}_step": curve.step}
            fields |= {f"{name}_caveat": curve.caveat.strip("()")} if curve.caveat else {}
        self._print("progress", **fields, ranks=look.states)

    def end(self, diagnosis: Diagnosis, root: Path, status: int) -> None:
        self._print("end", status=status, **diagnosis.as_json())
