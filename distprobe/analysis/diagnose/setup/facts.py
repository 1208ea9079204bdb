"""Reads the setup probe's facts from the ranks' records, and makes findings of them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from distprobe.analysis.diagnose.context import SYMPTOMS, Row, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding

LOSS = {"kind": "logged", "name": "loss"}
# What follows when a model is taught the wrong thing, or nothing.
NOT_LEARNING = (*SYMPTOMS, "no_gradient", "not_updated", "tiny_updates")
_LOSSES = "SELECT step, name, mean FROM latest WHERE kind = 'logged' ORDER BY step, name LIMIT 40"


def facts(context: RuleContext, kind: str) -> list[Row]:
    """The facts of one kind, oldest first, each with its `attempt` and `rank`.

    A restart may have mended the job, so only the last attempt that has any counts.
    """
    described = [each for each in context.coverage if any(r.setup for r in each.records)]
    found = [
        fact | {"attempt": record.attempt, "rank": record.rank}
        for each in described[-1:]
        for record in each.records
        for fact in record.setup
        if fact.get("fact") == kind
    ]
    return sorted(found, key=lambda fact: (fact["step"], fact["rank"]))


def needs_setup(context: RuleContext) -> list[str]:
    planned = any("setup" in record.plan for each in context.coverage for record in each.records)
    return [] if planned else ["setup"]


def grouped(rows: Iterable[Row], key: str) -> dict[int, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def passes(update: Row) -> list[Row]:
    """The backward passes that led up to an update."""
    found: dict[str, Row] = {}
    for key, value in update.items():
        number, dot, name = key.partition(".")
        if dot:
            place = {each: update[each] for each in ("step", "attempt", "rank")}
            found.setdefault(number, place)[name] = value
    return [found[number] for number in sorted(found, key=int)]


def lasting(rows: Sequence[Row], holds: Callable[[Row], object], least: int) -> Iterator[list[Row]]:
    """The rows of the ranks on which `holds` is true of every row, if there are any such ranks."""
    own = grouped(rows, "rank").values()
    found = [row for each in own if len(each) >= least and all(map(holds, each)) for row in each]
    if found:
        yield sorted(found, key=lambda row: (row["step"], row["rank"]))


def first_passes(context: RuleContext) -> list[Row]:
    """The first backward pass of each update, which alone has its whole graph described."""
    return [passes(update)[0] for update in facts(context, "update")]


def watched(context: RuleContext, found: Iterable[Row]) -> list[Row]:
    """Those of `found` whose rank has one in both steps whose module calls were watched.

    They are of how the job is built, and so are dated to its first step, which is never watched.
    """
    rows = list(found)
    steady = {rank for rank, own in grouped(rows, "rank").items() if len(grouped(own, "step")) > 1}
    starts = [update["step"] for update in facts(context, "update")]
    return [row | {"step": min([row["step"], *starts])} for row in rows if row["rank"] in steady]


def about(
    rows: Sequence[Row],
    tensor: Row,
    severity: str,
    message: str,
    *evidence: str,
    causes: tuple[str, ...] = (),
    query: str = _LOSSES,
) -> Finding:
    """A finding at the first of `rows`, on all their ranks."""
    ranks = [row["rank"] for row in rows]
    return finding(
        rows[0] | tensor, severity, message, *evidence, ranks=ranks, causes=causes, query=query
    )


def model_input(context: RuleContext, *slots: str) -> Row:
    """The first of the model's inputs that ends in one of `slots`, or else the loss."""
    query = "SELECT kind, name, slot FROM tensor_rows WHERE kind = 'input' ORDER BY step, seq"
    rows = context.run.sql(f"{query} LIMIT 16").to_pylist()
    return next((row for slot in slots for row in rows if row["slot"].endswith(slot)), LOSS)
