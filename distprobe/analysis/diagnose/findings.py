"""What a diagnosis is made of."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distprobe.format.wording import shell_path

_JSON_KEYS = ("rule", "severity", "step", "ranks", "kind", "name", "message", "slot", "attempt")
NO_ROWS_YET = "the run has no rows yet"


@dataclass(frozen=True)
class Finding:
    """One thing that went wrong. `kind`, `name` and `slot` say which tensor shows it first."""

    rule: str
    # "error" for what is certainly wrong, "warning" for what looks suspicious.
    severity: str
    step: int | None
    # Empty if the rows cannot tell.
    ranks: tuple[int, ...]
    kind: str | None
    name: str | None
    message: str
    slot: str = ""
    attempt: int | None = None
    first_rank: int = 0
    evidence: tuple[str, ...] = ()
    causes: tuple[str, ...] = ()
    # SQL for `Run.sql` or `distprobe query` that shows the evidence.
    query: str = ""
    # The findings that follow from this one. They are not listed again.
    consequences: tuple["Finding", ...] = ()
    # A shell command that runs the job again, and captures what would say more.
    capture: str = ""
    # For a spike, the column of the summary in which it was measured.
    statistic: str | None = None

    def command(self, run: str | Path) -> str:
        """The shell command that runs `query` on the run at `run`."""
        needs_no_escapes = not re.search(r'[$`"\\!]', self.query)
        query = f'"{self.query}"' if needs_no_escapes else shlex.quote(self.query)
        return f"distprobe query {shell_path(run)} {query}"

    def as_json(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _JSON_KEYS} | {
            "ranks": list(self.ranks),
            "evidence": list(self.evidence),
            "causes": list(self.causes),
            "consequences": [each.as_json() for each in self.consequences],
            "query": self.query,
            "capture": self.capture,
            "statistic": self.statistic,
        }


@dataclass(frozen=True)
class Skipped:
    """A rule that could not run, because the run lacks its rows or because it raised an error."""

    rule: str
    # The probes to add, or what else to do.
    needs: str
    # What the rule raised, or empty if it only lacks rows.
    error: str = ""


@dataclass(frozen=True)
class Diagnosis:
    """The findings, root cause first, and what could not be checked."""

    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]
    # What limits the diagnosis: a job that is still running, several attempts, lost rows.
    notes: tuple[str, ...] = ()
    # If the job has ended and the run has no rows, the reason.
    nothing_captured: str | None = None
    # True if a pass over the whole of a long run is due, and was left for later.
    provisional: bool = False

    @property
    def failed(self) -> tuple[Skipped, ...]:
        """The skipped rules that raised an error, and so may have missed a fault."""
        return tuple(each for each in self.skipped if each.error)

    @property
    def ok(self) -> bool:
        """True if no finding is an error, no rule failed, and the job did not end with no rows."""
        if self.failed or self.nothing_captured:
            return False
        return all(finding.severity != "error" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        """What `distprobe diagnose --json` prints."""
        return {
            "findings": [finding.as_json() for finding in self.findings],
            "skipped": [
                {"rule": each.rule, "needs": each.needs}
                | ({"error": each.error} if each.error else {})
                for each in self.skipped
            ],
            "notes": list(self.notes),
            **({"nothing_captured": self.nothing_captured} if self.nothing_captured else {}),
        }
