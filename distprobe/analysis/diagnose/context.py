"""The `Rule` type, and the `RuleContext` through which a rule reads a run."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from distprobe.analysis.database import read_sql
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.reader import Reader
from distprobe.format.selection import PROBES

Row = dict[str, Any]
Limits = Mapping[str, float]


class RuleContext:
    """What the rules read a run through. views.sql defines the tables that they can query."""

    def __init__(self, run: Reader) -> None:
        self.run = run
        self.coverage = run.coverage()
        self.has_shards = any(rank.rows for each in self.coverage for rank in each.ranks)
        run.sql(read_sql("diagnose/views"))
        source = "rows_of_shards" if self.has_shards else "rows_of_summary"
        run.sql(f"CREATE OR REPLACE TEMP VIEW rank_rows AS FROM {source}")
        (contents,) = self.rows("contents")
        self.kinds = frozenset(contents["kinds"] or ())
        self.has_sketches = bool(contents["has_sketches"])
        self.has_float16 = bool(contents["has_float16"])
        # How many parameters have no known layout over the ranks.
        self.n_unplaced: int = contents["n_unplaced"]

    def rows(self, name: str, *sources: Mapping[str, Any], **more: Any) -> list[Row]:
        """Run `name`.sql, such as "numerics/spike", with each `$key` from `sources` or `more`."""
        query = read_sql(f"diagnose/{name}")
        known = {key: value for source in (*sources, more) for key, value in source.items()}
        params = {key: known[key] for key in re.findall(r"\$([a-z_]+)", query)}
        return list(self.run.sql(query, params or None).to_pylist())

    def close(self) -> None:
        """Free the tables that were made for the rules."""
        self.run.sql("DROP TABLE tensor_rows; DROP TABLE IF EXISTS gradient_sums")

    def lacks(self, needs: Iterable[str]) -> list[str]:
        """The entries of `needs` that the run does not meet, written as in `Rule.needs`."""
        has = {probe for probe, type in PROBES.items() if type.kind in self.kinds}
        has |= {"shards"} if self.has_shards else set()
        has |= {"sketch=64"} if self.has_sketches else set()
        return [need.split("|")[0] for need in needs if has.isdisjoint(need.split("|"))]


@dataclass(frozen=True)
class Rule:
    """One kind of fault.

    `find` runs on every run, since weaker evidence may do. The rule is listed as skipped if it
    finds nothing and the run lacks what it needs.
    """

    name: str
    find: Callable[[RuleContext, Limits], Iterable[Finding]]
    # Probes (`a|b` for either), "shards" or "sketch=64"; or a function that says what is lacking.
    needs: tuple[str, ...] | Callable[[RuleContext], list[str]]
    # The likely causes, for findings that name none of their own.
    causes: tuple[str, ...]
    # The rules whose findings, from the same step on, are consequences of this one's.
    explains: tuple[str, ...] = ()
    # The thresholds that users can set, with their defaults.
    limits: Limits = field(default_factory=dict)


# What any fault that changes the numbers can bring about.
SYMPTOMS = ("spike", "growth", "outlier_rank", "vanishing", "overflow_risk", "underflow")


def finding(
    row: Row,
    severity: str,
    message: str,
    *evidence: str,
    query: str,
    ranks: Iterable[int | None] | None = None,
    causes: tuple[str, ...] = (),
    statistic: str | None = None,
) -> Finding:
    """A finding about the tensor and step of `row`. `diagnose` fills in the rule's name."""
    ranks = (row.get("ranks") or ()) if ranks is None else ranks
    return Finding(
        rule="",
        severity=severity,
        step=row.get("step"),
        ranks=tuple(sorted({rank for rank in ranks if rank is not None})),
        kind=row.get("kind"),
        name=row.get("name"),
        message=message,
        slot=row.get("slot") or "",
        attempt=row.get("attempt"),
        first_rank=row.get("first_rank") or 0,
        evidence=tuple(filter(None, evidence)),
        causes=causes,
        query=query,
        statistic=statistic,
    )
