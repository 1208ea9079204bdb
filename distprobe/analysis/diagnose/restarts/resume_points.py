"""Finds where each attempt resumed, and measures its tensors against the earlier attempt's."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from distprobe.analysis.diagnose.context import Row, RuleContext

# The rows of one kind at one step, by name, slot and stage.
Snapshot = dict[tuple[str, str, int], Row]


@dataclass(frozen=True)
class ResumePoint:
    """The step at which an attempt started, with access to the rows on both sides of it."""

    context: RuleContext
    attempt: int
    start: int
    # The attempt that it goes on from.
    parent: int
    # The steps that have rows, in order, by kind and attempt.
    steps: dict[tuple[str, int], list[int]]

    def at(self, kind: str, attempt: int, step: int | None) -> Snapshot:
        if step not in self.steps.get((kind, attempt), ()):
            return {}
        rows = self.context.rows("restarts/snapshot", kind=kind, attempt=attempt, step=step)
        saved = kind == "saved_param"
        return {(row["name"], "" if saved else row["slot"], row["first_rank"]): row for row in rows}

    def saves(self, attempt: int, step: int) -> list[Snapshot]:
        """Each save of a step. One may be of another model, or of a swapped-in average."""
        saves: dict[str, Snapshot] = defaultdict(dict)
        if step in self.steps.get(("saved_param", attempt), ()):
            for row in self.context.rows(
                "restarts/snapshot", kind="saved_param", attempt=attempt, step=step
            ):
                saves[row["slot"]][row["name"], "", row["first_rank"]] = row
        return list(saves.values())

    def facts(self, kind: str, attempt: int) -> list[Row]:
        """What the setup probe recorded of an attempt, on the first rank that it ran on."""
        records = (
            r for each in self.context.coverage if each.attempt == attempt for r in each.records
        )
        recorded = next((record.setup for record in records if record.setup), [])
        return [fact for fact in recorded if fact.get("fact") == kind]

    def first(self, kind: str) -> Snapshot:
        """This attempt's first rows of `kind`."""
        return self.at(kind, self.attempt, min(self.steps.get((kind, self.attempt), [-1])))

    def before(self, kind: str, step: int, back: int = 0) -> Snapshot:
        """The parent's last rows up to `step`, or those `back` captured steps before."""
        steps = [s for s in self.steps.get((kind, self.parent), ()) if s <= step][::-1][back:]
        return self.at(kind, self.parent, steps[0]) if steps else {}

    def earlier(self, kind: str) -> list[tuple[int, int]]:
        """The attempts and steps of all earlier rows of `kind`, in order."""
        return [(a, step) for a in range(self.attempt) for step in self.steps.get((kind, a), ())]

    def initial(self) -> Snapshot:
        """The weights at step 0."""
        attempts = [attempt for attempt, step in self.earlier("param") if step == 0]
        return self.at("param", attempts[-1], 0) if attempts else {}


def resume_points(context: RuleContext) -> Iterator[ResumePoint]:
    """The start of each attempt after the first, unless a later attempt ran that step again."""
    query = (
        "SELECT kind, attempt, list_sort(list(DISTINCT step)) AS steps FROM summary GROUP BY ALL"
    )
    steps = {
        (row["kind"], row["attempt"]): row["steps"] for row in context.run.sql(query).to_pylist()
    }
    known: dict[int, list[int]] = defaultdict(list)
    for (_, attempt), own in steps.items():
        known[attempt] += own[0], own[-1]
    for each in context.coverage:
        ends = (end for record in each.records for end in (record.first_step, record.last_step))
        known.get(each.attempt, []).extend(end for end in ends if end is not None)
    spans = {attempt: (min(ends), max(ends)) for attempt, ends in sorted(known.items())}
    for attempt, (start, _) in spans.items():
        redone = any(other > attempt and first <= start for other, (first, _) in spans.items())
        parents = [
            other
            for other, (first, last) in spans.items()
            if other < attempt and (start == 0 or first < start)
        ]
        # One that never came this far did not write the checkpoint.
        parents.sort(key=lambda other: spans[other][1] >= start - 2)
        if parents and not redone:
            yield ResumePoint(context, attempt, start, parents[-1], steps)


def step_of(snapshot: Snapshot) -> int | None:
    return next((row["step"] for row in snapshot.values()), None)


def pairs(new: Snapshot, old: Snapshot) -> list[tuple[Row, Row]]:
    """The tensors that both hold whole. A rank's own tensors compare only at one world size."""
    return [
        (a, b)
        for key, a in new.items()
        if (b := old.get(key)) and a["fingerprint"] and b["fingerprint"]
        if a["numel"] == b["numel"]
        if "local" not in (a["layout"], b["layout"]) or a["n_ranks"] == b["n_ranks"]
    ]


def changed(new: Snapshot, old: Snapshot) -> list[tuple[Row, Row]]:
    """The pairs that differ in any bit."""
    return [(a, b) for a, b in pairs(new, old) if a["fingerprint"] != b["fingerprint"]]


def distance(a: Row, b: Row) -> float:
    """How far apart two tensors are, or without sketches the least that they can be."""
    if a["sketch"] and b["sketch"] and len(a["sketch"]) == len(b["sketch"]):
        return math.dist(a["sketch"], b["sketch"])
    return float(abs(a["l2"] - b["l2"]))


def relative(a: Row, b: Row) -> float:
    return distance(a, b) / (max(a["l2"], b["l2"]) or 1)


def apart(new: Snapshot, old: Snapshot) -> float:
    """The distance over all tensors, as a share of their norm. NaN if they have none in common."""
    both = pairs(new, old)
    norm = math.hypot(*(max(a["l2"], b["l2"]) for a, b in both))
    return math.hypot(*(distance(a, b) for a, b in both)) / norm if norm else math.nan
