"""The lines that `merge` and `show` both print: what a run holds, and what is wrong with it."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from distprobe.analysis.coverage import Coverage, RankCoverage
from distprobe.analysis.database import read_sql
from distprobe.analysis.reader import Reader
from distprobe.cli.output import WIDTH, number, printable, say
from distprobe.format.wording import count, numbered, shell_path, some, weights_of_step

_MOST_LINES = 8


class Line(NamedTuple):
    """What is known under one label. `bad` lines are coloured."""

    label: str
    text: str
    bad: bool = False


def step_span(first: int, last: int) -> str:
    """`3`, or `3-7`."""
    return str(first) if first == last else f"{first}-{last}"


def _contents(run: Reader, coverage: list[Coverage]) -> Iterator[Line]:
    facts = run.sql(read_sql("overview")).to_pylist()[0]
    if not facts["n_rows"]:
        yield Line("steps", "none captured")
        return
    yield Line("steps", f"{step_span(*facts['steps'])} ({facts['n_steps']:,} with rows)")
    if len(facts["attempts"]) > 1:
        used = ", ".join(f"{a['attempt']} for {step_span(*a['steps'])}" for a in facts["attempts"])
        yield Line("attempts", f"each step is read from its latest attempt: {used}")
    elif len(coverage) > 1:
        used = facts["attempts"][0]["attempt"]
        yield Line(
            "attempts", f"{len(coverage)}; each step is read from its latest attempt: {used}"
        )
    rows = sum(rank.rows for attempt in coverage for rank in attempt.ranks)
    held = f"{rows:,} in shards" if rows else "no shards"
    yield Line("rows", f"{held}, {facts['n_rows']:,} in the summary: {', '.join(facts['kinds'])}")
    if facts["losses"]:
        first, last = (f"{number(x['loss'])} at step {x['step']}" for x in facts["losses"])
        yield Line("loss", first if first == last else f"{first} -> {last}")
    for label, what in (
        ("non-finite", "with NaN or Inf"),
        ("replicas", "whose replicas differ"),
        ("incomplete", "with a piece or a rank missing"),
    ):
        if found := facts[label.replace("-", "_")]:
            first = f"step {found['step']}, {found['kind']} {found['name']}"
            yield Line(label, f"{count(found['n'], 'row')} {what}; first at {first}", True)
        elif label == "non-finite":
            yield Line(label, "none")


def _ending(rank: RankCoverage) -> str:
    if rank.status == "missing":
        return "left no record and no rows"
    if rank.status == "finished":
        return "finished"
    status = "not ended (running, hung or killed)" if rank.status == "running" else rank.status
    if rank.last_step is None:
        return f"{status}; no step finished"
    tensor = f"{rank.last_kind} {rank.last_name}"
    if rank.last_name is None:
        return f"{status}; last step {rank.last_step}"
    if rank.last_step == rank.last_row_step:
        return f"{status}; last at step {rank.last_step}, {tensor}"
    return f"{status}; last step {rank.last_step}; last row at step {rank.last_row_step}, {tensor}"


def _coverage(coverage: Coverage, label: str) -> Iterator[Line]:
    endings = defaultdict(list)
    for rank in coverage.ranks:
        if rank.status != "unselected":
            endings[_ending(rank)].append(rank.rank)
    # The few ranks that differ from the rest are the ones to look at.
    for ending, ranks in sorted(endings.items(), key=lambda item: len(item[1])):
        yield Line(label, f"{numbered('rank', ranks)} {ending}", ending != "finished")
    if left_out := [rank.rank for rank in coverage.ranks if not rank.selected]:
        yield Line(label, f"{numbered('rank', left_out)} not selected")
    for what, amounts in (
        ("dropped by", {rank.rank: rank.rows_dropped for rank in coverage.ranks}),
        ("in no readable shard, written by", {r.rank: r.rows_lost for r in coverage.ranks}),
    ):
        if ranks := [rank for rank, amount in amounts.items() if amount]:
            yield Line(
                "lost",
                f"{count(sum(amounts.values()), 'row')} {what} {numbered('rank', ranks)}",
                True,
            )


def _warnings(coverage: Coverage) -> Iterator[Line]:
    for pattern in coverage.unmatched_patterns:
        yield Line("warning", f"the pattern {pattern!r} matched no name on any rank", True)
    for warning, ranks in coverage.warnings.items():
        yield Line("warning", f"{numbered('rank', ranks)}: {warning}", True)


# How many of the latest saves get a line on whose weights they hold.
_MAX_HOLDS = 5


def _has_spare_copies(save: dict[str, Any]) -> bool:
    """Whether it holds the live weights, and then again, as a Trainer's under DeepSpeed does."""
    return bool(save["n_match"]) and len(save["holds"] or ()) == 1


def _checkpoints(run: Reader) -> Iterator[Line]:
    checked = run.sql(read_sql("checked")).to_pylist()
    # Where the run has one model, a save that matches needs no word on whose weights it holds.
    several = len({held["model"] for c in checked for held in c["holds"] or ()}) > 1
    known = [c for c in checked if not (c["n_differ"] or c["n_unchecked"])]
    if sound := [c for c in known if c["n_match"] == c["n"] or _has_spare_copies(c)]:
        names = sound[0]["checkpoint"] if len(sound) == 1 else f"{len(sound)} checkpoints"
        verb = "matches" if len(sound) == 1 else "match"
        yield Line("checkpoints", f"{names} {verb} the live weights")
    told = [c for c in known if any(several or h["step"] != c["step"] for h in c["holds"] or ())]
    for c in told[-_MAX_HOLDS:]:
        holds = [weights_of_step(held["step"], held["model"]) for held in c["holds"]]
        yield Line("checkpoints", f"{c['checkpoint']} (step {c['step']}) holds {some(holds)}")
    for c in checked:
        place = f"{c['checkpoint']} (step {c['step']})"
        if c["damaged"]:
            yield Line("checkpoints", f"{place} is {c['damaged']}", True)
        if c["n_differ"]:
            text = f"{c['n_differ']} of {count(c['n'], 'tensor')}, first {c['first_differing']}"
            yield Line("checkpoints", f"{place} DIFFERS from the live weights in {text}", True)
        elif c["n_unchecked"] and not c["damaged"]:
            text = f"{c['n_match']} match, {c['n_unchecked']} " if c["n_match"] else ""
            yield Line("checkpoints", f"{place}: {text}not compared: {c['unmatched']}")
    if unchecked := run.unchecked_checkpoints():
        names = unchecked[0] if len(unchecked) == 1 else f"{len(unchecked)} checkpoints"
        command = f"distprobe merge {shell_path(run.folder.root)}"
        yield Line("checkpoints", f"{names} unchecked; to check, run: {command}")


def describe(run: Reader, *, every_attempt: bool) -> Iterator[Line]:
    """The run in a few lines. Coverage and warnings are the last attempt's, or every attempt's."""
    coverage = run.coverage()
    if run.merged.behind:
        yield Line("behind", run.merged.behind, True)
    yield from _contents(run, coverage)
    for attempt in coverage[::-1] if every_attempt else coverage[-1:]:
        yield from _coverage(attempt, f"attempt {attempt.attempt}" if coverage[1:] else "ranks")
        yield from _warnings(attempt)
    for path, problem in run.unreadable.items():
        yield Line("left out", f"{path} {problem}", True)
    yield from _checkpoints(run)


def print_lines(lines: Iterable[Line], *, everything: bool = False) -> None:
    """Print `lines` under their labels; unless `everything`, only the first few under each."""
    labels = defaultdict(list)
    for line in dict.fromkeys(lines):
        labels[line.label].append(line)
    for label, group in labels.items():
        if not everything and len(group) > _MOST_LINES:
            group.sort(key=lambda line: not line.bad)
            more = f"and {len(group) - _MOST_LINES + 1} more; `distprobe show --all` lists them"
            group[_MOST_LINES - 1 :] = [Line(label, more)]
        for line in group:
            # Names and paths are never broken, so that they can be copied.
            pieces = textwrap.wrap(
                printable(line.text), WIDTH - 13, break_long_words=False, break_on_hyphens=False
            )
            for piece in [line.text] if "distprobe " in line.text else pieces:
                say(f"{label:<12} {piece}", "yellow" if line.bad else "")
                label = ""
