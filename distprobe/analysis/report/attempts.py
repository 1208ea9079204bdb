"""Chooses the attempt that each step is drawn from, since a restart repeats steps."""

from collections.abc import Mapping, Sequence

from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.reader import Reader

# How many earlier attempts get pictures of their own.
_MOST_ATTEMPTS = 4
# How many captured steps those pictures show before the first that was repeated.
_LEAD = 50


def repeated_attempts(run: Reader) -> dict[int, int]:
    """For each attempt with steps that a later attempt ran again, the first of those steps."""
    found = run.sql(
        "SELECT attempt, min(step) AS step FROM summary"
        " ANTI JOIN latest_attempts USING (step, attempt) GROUP BY attempt"
    )
    return {row["attempt"]: row["step"] for row in found.to_pylist()}


def attempt_of(finding: Finding, repeated: Mapping[int, int]) -> int | None:
    """The earlier attempt whose pictures show `finding`, or None for those of the latest rows."""
    if finding.attempt is None or finding.step is None or finding.attempt not in repeated:
        return None
    return finding.attempt if finding.step >= repeated[finding.attempt] else None


def attempts_to_draw(findings: Sequence[Finding], repeated: Mapping[int, int]) -> list[int]:
    """The earlier attempts that get pictures: those that findings name, then the most recent."""
    named = [attempt_of(finding, repeated) for finding in findings]
    wanted = dict.fromkeys([*named, *sorted(repeated, reverse=True)])
    return sorted([attempt for attempt in wanted if attempt is not None][:_MOST_ATTEMPTS])


def select_rows(run: Reader, attempt: int | None = None, first: int | None = None) -> None:
    """Point the report's queries at the latest rows, or at `attempt`'s around step `first`."""
    run.sql(read_sql("report/attempts"), {"attempt": attempt, "first": first, "lead": _LEAD})
    run.sql(read_sql("report/views"))
