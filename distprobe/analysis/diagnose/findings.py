"""What a diagnosis is made of."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distprobe.format.wording import shell_path

_JSON_KEYS = ("rule", "severity", "step", "ranks", "kind", "name", "message")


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

    def command(self, run: str | Path) -> str:
        """The shell command that runs `query` on the run at `run`."""
        needs_no_escapes = not re.search(r'[$`"\\!]', self.query)
        query = f'"{self.query}"' if needs_no_escapes else shlex.quote(self.query)
        return f"distprobe query {shell_path(run)} {query}"


@dataclass(frozen=True)
class Skipped:
    """A rule that the run lacks the rows for. `needs` is the probes to add, or what else to do."""

    rule: str
    needs: str


@dataclass(frozen=True)
class Diagnosis:
    """The findings, root cause first, and what could not be checked."""

    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]
    # What limits the diagnosis: a job that is still running, several attempts, lost rows.
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def as_json(self) -> dict[str, Any]:
        """What `distprobe diagnose --json` prints."""
        return {
            "findings": [
                {key: getattr(finding, key) for key in _JSON_KEYS} | {"ranks": list(finding.ranks)}
                for finding in self.findings
            ],
            "skipped": [{"rule": each.rule, "needs": each.needs} for each in self.skipped],
        }
