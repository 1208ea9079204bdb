"""`outlier_rank`: a rank that is always different from its data-parallel peers."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise, over_ranks, tensor
from distprobe.format.wording import numbered


def _batches_are_fixed(context: RuleContext) -> bool:
    query = (
        "SELECT count(DISTINCT fingerprint) <= count(DISTINCT (name, slot, first_rank))"
        " AND count(fingerprint) > 0 FROM tensor_rows WHERE kind = 'input'"
    )
    return bool(context.run.sql(query)[0][0].as_py())


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("ranks/outlier_rank", limits, has_shards=context.has_shards)
    if rows and _batches_are_fixed(context):
        # Then ranks differ for good, as their batches do, and some are fitted sooner.
        rows = context.rows(
            "ranks/outlier_rank",
            limits,
            has_shards=context.has_shards,
            factor=limits["factor"] ** 3,
        )
        rows = [row for row in rows if row["kind"] in ("input", "activation")]
    for first in rows[:1]:
        key = ("kind", "name", "slot", "first_rank")
        ranks = {row["rank"] for row in rows if all(row[k] == first[k] for k in key)}
        hosts = {
            record.host
            for attempt in context.coverage
            for record in attempt.records
            if attempt.attempt == first["attempt"] and record.rank in ranks
        }
        yield finding(
            first,
            "warning",
            f"{tensor(first)} stays {'larger' if first['rms'] > first['usual'] else 'smaller'} on "
            f"{numbered('rank', ranks)} than on the others",
            f"its rms is {first['rms']:.3g} on rank {first['rank']}, and about "
            f"{first['usual']:.3g} elsewhere",
            f"this holds in {first['n_far']:,.0f} of the {first['n_steps']:,} captured steps since",
            f"the host is {min(hosts)}" if len(hosts) == 1 else "",
            likewise(rows),
            ranks=ranks,
            query=over_ranks(context, first, "host, rms, mean, abs_max"),
        )


OUTLIER_RANK = Rule(
    "outlier_rank",
    _find,
    needs=("activations|inputs|local_grads|activation_grads",),
    causes=(
        "that rank reads other data, or preprocesses it differently",
        "its device is faulty, or it runs other code or settings",
    ),
    explains=("spike", "growth"),
    limits={"factor": 1.3, "steps": 4},
)
