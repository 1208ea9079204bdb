"""`memory_growth`: memory that rises at every step, and when it will run out."""

from collections import defaultdict
from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import duration, size
from distprobe.format.wording import count, numbered

_KEPT_LOSSES = "each step's loss tensor is kept, with its graph; keep `loss.item()` instead"
_CAUSES = (
    "losses or outputs are kept in a list, or added up, without `.item()` or `.detach()`",
    "a cache that is never emptied, or a hook that is registered again at every step",
)
# A job may hold a few steps' losses until it logs them.
_MANY_LOSSES = 16


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    if "timing" not in context.kinds:
        return
    alike = defaultdict(list)
    for row in context.rows("resources/memory_growth", limits, many_losses=_MANY_LOSSES):
        alike[row["attempt"], row["memory"]].append(row)
    for (attempt, memory), rows in alike.items():
        worst, ranks = rows[0], [row["rank"] for row in rows]
        left, kept = round(worst["steps_left"]), worst["keeps_losses"]
        yield finding(
            {"attempt": attempt, "step": worst["step"]},
            "warning",
            f"the {memory} memory of {numbered('rank', ranks)} grows by {size(worst['per_step'])} "
            f"a step, and will run out near step {worst['last_step'] + left:,}",
            f"rank {worst['rank']} on {worst['host']} gained {size(worst['grown'])} in "
            f"{count(worst['n_steps'], 'step')}, and held {size(worst['used'])} at step "
            f"{worst['last_step']}",
            f"at this rate, what is left lasts for {duration(left * worst['pace'])} from that step",
            f"the job still holds its last {worst['live_losses']} loss tensors" if kept else "",
            ranks=ranks,
            causes=(_KEPT_LOSSES,) if kept else _CAUSES,
            query=f"SELECT step, {memory}_bytes, live_losses FROM shards WHERE kind = 'timing' "
            f"AND attempt = {attempt} AND rank = {worst['rank']} ORDER BY step DESC LIMIT 40",
        )


MEMORY_GROWTH = Rule(
    "memory_growth",
    _find,
    needs=("timing", "shards"),
    causes=_CAUSES,
    limits={"bytes": 5e7, "days": 30},
)
