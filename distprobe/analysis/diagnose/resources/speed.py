"""`slow_rank` and `slow_loader`: a rank that holds the others up, and a job that waits for data."""

from collections import defaultdict
from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Row, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import duration
from distprobe.format.stalls.frames import short
from distprobe.format.wording import numbered, some

_PHASES = {
    "data": "between steps, where it gets its batch",
    "loader": "in its data loader",
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "optimizer": "in the optimizer",
}
_DATA = ("its files are larger or on a slower disk, or its host has too few cores for the workers",)
_CAUSES = {
    "data": (*_DATA, "it alone logs or saves at every step"),
    "loader": _DATA,
    "batches": ("samples are dealt to the ranks unevenly; balance their lengths, or pack them",),
}
_DEVICE = (
    "its device is throttled, faulty or shared with another job; compare the clocks in nvidia-smi",
    "it runs code that the others do not, or recompiles at every step",
)
# A longer batch explains a time up to this many times its share, since attention is quadratic.
_BATCH_MARGIN = 1.5


def _times(row: Row, by: str) -> str:
    columns = ", ".join(
        f"round(median({name}_seconds), 4) AS {name}"
        for name in ("data", "forward", "backward", "optimizer", "wait")
    )
    where = f"kind = 'timing' AND attempt = {row['attempt']} AND step >= {row['step']}"
    return f"SELECT rank, {columns} FROM shards WHERE {where} GROUP BY rank ORDER BY {by} LIMIT 40"


def _reason(row: Row) -> str:
    """The phase in which the rank is slow, or "batches" if their size accounts for it."""
    if row["batch"] and row["usual_batch"] and row["batch"] > 1.1 * row["usual_batch"]:
        allowed = _BATCH_MARGIN * row["batch"] / row["usual_batch"] * row["usual_seconds"]
        if row["phase_seconds"] <= allowed:
            return "batches"
    if row["phase"] == "data" and (row["loader_seconds"] or 0) > row["phase_seconds"] / 2:
        return "loader"
    return str(row["phase"])


def _slow_ranks(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if "timing" not in context.kinds:
        return
    context.rows("resources/timed_steps")
    alike = defaultdict(list)
    for row in context.rows("resources/slow_rank", limits):
        alike[row["attempt"], _reason(row)].append(row)
    for (_, reason), rows in alike.items():
        worst, ranks = rows[0], [row["rank"] for row in rows]
        who = f"{numbered('rank', ranks)} on {some(sorted({row['host'] for row in rows}))}"
        one, phase = len(rows) == 1, _PHASES.get(reason) or _PHASES[worst["phase"]]
        if reason == "batches":
            sizes = f"{worst['batch']:,.0f} {'tokens' if worst['in_tokens'] else 'samples'}"
            what = f"only {'has' if one else 'have'} longer batches, {sizes} against "
            what += f"{worst['usual_batch']:,.0f}"
        else:
            what = f"is slow {phase}" if one else f"are each slow {phase}"
            what += f", at {short(worst['line'])}" if worst["line"] else ""
        share = min(1, worst["lost_seconds"] / worst["step_seconds"])
        yield finding(
            {"attempt": worst["attempt"], "step": min(row["step"] for row in rows)},
            "warning",
            f"{who} {what}; that costs the job {share:.0%} of its time",
            f"rank {worst['rank']} spends {duration(worst['phase_seconds'])} {phase}, and its "
            f"peers {duration(worst['usual_seconds'])}",
            f"they wait for {duration(worst['peers_wait'])} in a step of "
            f"{duration(worst['step_seconds'])}",
            f"it was late in {worst['n_late']:,} of {worst['n_steps']:,} timed steps, last at step "
            f"{worst['last_step']}",
            ranks=ranks,
            causes=_CAUSES.get(reason, _DEVICE),
            query=_times(worst, f"{worst['phase']} DESC"),
        )


def _slow_loader(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if "timing" not in context.kinds:
        return
    context.rows("resources/timed_steps")
    for row in context.rows("resources/slow_loader", limits):
        where = "waiting for its data loader" if row["has_loader"] else _PHASES["data"]
        yield finding(
            row,
            "warning",
            f"the whole job spends {row['seconds'] / row['step_seconds']:.0%} of its time {where}"
            + (f", at {short(row['line'])}" if row["line"] else ""),
            f"that is {duration(row['seconds'])} in a step of {duration(row['step_seconds'])}",
            query=_times(row, "rank"),
        )


SLOW_RANK = Rule(
    "slow_rank",
    _slow_ranks,
    needs=("timing", "shards"),
    causes=_DEVICE,
    limits={"share": 0.15, "seconds": 0.02, "steps": 10},
)
SLOW_LOADER = Rule(
    "slow_loader",
    _slow_loader,
    needs=("timing", "shards"),
    causes=(
        "too few loader workers, or none; decoding or tokenising that could be done beforehand",
        "the data is on a slow or distant disk",
    ),
    limits={"share": 0.3, "seconds": 0.02},
)
