"""Runs the rules on a run, and folds each consequence under its cause."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Any

from distprobe.analysis.diagnose.context import SYMPTOMS, Rule, RuleContext
from distprobe.analysis.diagnose.empty import QUIET_FLIGHT, has_ended, why_empty
from distprobe.analysis.diagnose.findings import NO_ROWS_YET, Diagnosis, Finding, Skipped
from distprobe.analysis.diagnose.flow.results import preflight_notes
from distprobe.analysis.diagnose.incremental import Checked, check_again
from distprobe.analysis.diagnose.rules import RULES
from distprobe.analysis.reader import Reader
from distprobe.format.errors import ConfigError, DistprobeError, suggest
from distprobe.format.selection import ALWAYS_ON
from distprobe.format.wording import count, numbered

__all__ = ["THRESHOLDS", "Diagnosis", "Finding", "Skipped", "check_thresholds", "diagnose"]

THRESHOLDS = {f"{rule.name}.{key}": value for rule in RULES for key, value in rule.limits.items()}
_BY_NAME = {rule.name: rule for rule in RULES}
# The steps within which a later warning is taken for the consequence of an earlier one.
_SOON = 10


def check_thresholds(given: Mapping[str, Any]) -> dict[str, float]:
    """Every threshold, with `given` in place of the defaults."""
    thresholds = dict(THRESHOLDS)
    for key, value in given.items():
        if key not in THRESHOLDS:
            remedy = suggest(str(key), THRESHOLDS) or f"; choose from {', '.join(THRESHOLDS)}"
            raise ConfigError(f"unknown threshold {key!r}{remedy}")
        try:
            thresholds[key] = float(value)
        except (TypeError, ValueError):
            thresholds[key] = math.nan
        if not 0 < thresholds[key] < math.inf:
            example = f"{key}={THRESHOLDS[key]:g}"
            raise ConfigError(f"{key} is {value!r}; it takes a positive number, as in {example}")
    return thresholds


def _explains(root: Finding, other: Finding) -> bool:
    if other.rule not in _BY_NAME[root.rule].explains or None in (root.step, other.step):
        return False
    later = (other.step or 0) - (root.step or 0)
    if root.severity == "error":
        return later >= 0
    # A warning explains only other warnings, and only those that follow soon, unless it is about
    # a lasting state such as growth.
    lasting = root.rule in SYMPTOMS and root.rule != "spike"
    return other.severity == "warning" and later >= 0 and (lasting or later <= _SOON)


def fold(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Sort findings root cause first, and nest each one under the finding that explains it."""
    line = {rule.name: number for number, rule in enumerate(RULES)}
    families: list[list[Finding]] = []
    for finding in sorted(findings, key=lambda f: (f.severity, f.step or 0, line[f.rule])):
        for family in families:
            if any(_explains(member, finding) for member in family):
                family.append(finding)
                break
        else:
            families.append([finding])
    roots = [replace(root, consequences=tuple(rest)) for root, *rest in families]
    # Among warnings, a definite mechanism says more than an earlier symptom.
    return tuple(sorted(roots, key=lambda f: 0 if f.severity == "error" else 1 + line[f.rule]))


def _nothing_captured(context: RuleContext) -> str | None:
    if context.kinds or not context.coverage or not has_ended(context.coverage[-1]):
        return None
    return why_empty(context.coverage[-1])


def _notes(context: RuleContext) -> Iterator[str]:
    if not context.kinds:
        if not _nothing_captured(context):
            yield NO_ROWS_YET
    elif not context.has_shards:
        yield "the shards are gone, so this is from the summary alone"
    elif context.coverage and has_ended(last := context.coverage[-1]):
        if not any(rank.rows for rank in last.ranks):
            yield f"attempt {last.attempt} has no rows: {why_empty(last)}"
        elif last.record and last.record.flight_recorder and context.kinds <= set(ALWAYS_ON):
            yield QUIET_FLIGHT
    if len(context.coverage) > 1:
        yield f"{len(context.coverage)} attempts; each step is read from its latest attempt"
    for attempt in context.coverage[-1:]:
        for status, text in (("running", "not ended"), ("terminated", "stopped by SIGTERM")):
            if ranks := [rank for rank in attempt.ranks if rank.status == status]:
                steps = [rank.last_step for rank in ranks if rank.last_step is not None]
                seen = f", last seen at {numbered('step', steps)}" if steps else ""
                yield f"{text}: {numbered('rank', (rank.rank for rank in ranks))}{seen}"
    if context.n_unplaced and any(len(attempt.ranks) > 1 for attempt in context.coverage):
        yield (
            f"replicas went unchecked for {count(context.n_unplaced, 'parameter')}, since nothing "
            "says which ranks hold copies; set dp_group, and tp_group if they are split"
        )
    if dropped := sum(rank.rows_dropped for each in context.coverage for rank in each.ranks):
        yield f"{count(dropped, 'row')} were dropped during capture"
    thinned = (record.thinned_from for each in context.coverage for record in each.records)
    if (since := min((step for step in thinned if step is not None), default=None)) is not None:
        yield f"disk_budget ran short, so after step {since} tensors have rows only at events"
    yield from preflight_notes(context)
    yield from context.run.left_out()


def _apply(
    rule: Rule, context: RuleContext, thresholds: Mapping[str, float]
) -> tuple[list[Finding], Skipped | None]:
    """The rule's findings, and why it could not run if it could not."""
    limits = {key: thresholds[f"{rule.name}.{key}"] for key in rule.limits}
    found = []
    try:
        for finding in rule.find(context, limits):
            found.append(replace(finding, rule=rule.name, causes=finding.causes or rule.causes))
        lacking = rule.needs(context) if callable(rule.needs) else context.lacks(rule.needs)
    except Exception as error:
        # DuckDB turns Ctrl-C during a query into a RuntimeError, often with no cause attached.
        if isinstance(error.__context__, KeyboardInterrupt) or str(error) == "Query interrupted":
            raise KeyboardInterrupt from None
        kind = "" if isinstance(error, DistprobeError) else f"{type(error).__name__}: "
        cause = kind + str(error).strip().partition("\n")[0]
        return found, Skipped(rule.name, "its error to be fixed", cause)
    return found, Skipped(rule.name, ", ".join(lacking)) if lacking and not found else None


def _check(run: Reader, thresholds: Mapping[str, float]) -> Checked:
    with closing(RuleContext(run)) as context:
        results = [_apply(rule, context, thresholds) for rule in RULES]
    return Checked(
        findings=tuple(finding for found, _ in results for finding in found),
        skipped=tuple(reason for _, reason in results if reason),
        notes=tuple(_notes(context)),
        nothing_captured=_nothing_captured(context),
        kinds=tuple(sorted(context.kinds)),
        unchecked=tuple(run.unchecked_checkpoints()),
    )


def diagnose(
    run: Reader, thresholds: Mapping[str, Any] | None = None, *, whole: bool | None = None
) -> Diagnosis:
    """What went wrong in `run`. A rule that raises is listed as skipped, and the rest still run.

    Of a long run that was diagnosed before, only the new steps are read, until a pass over all of
    it is due. `whole=True` makes that pass now, and `whole=False` leaves it for another call.
    """
    limits = check_thresholds(thresholds or {})
    checked = check_again(run, partial(_check, thresholds=limits), limits, whole)
    notes = checked.notes
    if n := len(checked.unchecked):
        notes += (f"{count(n, 'checkpoint')} unchecked until `distprobe merge` has run",)
    findings = fold(checked.findings)
    return Diagnosis(
        findings, checked.skipped, notes, checked.nothing_captured, provisional=checked.provisional
    )
