"""`identical_init`: parameters under different names that start from the same random values."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.wording import likewise
from distprobe.format.wording import count


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    rows = context.rows("training/identical_init", has_grads="grad" in context.kinds)
    for first in rows[:1]:
        copies = first["copies"]
        stages = {copy["first_rank"] for copy in copies}
        one, other = (
            copy["name"] + (f" on rank {copy['first_rank']}" if len(stages) > 1 else "")
            for copy in copies[:2]
        )
        yield finding(
            first | copies[1],
            "warning",
            f"{other} starts out equal to {one}",
            f"{len(copies):,} parameters have that fingerprint, and they are not tied",
            f"there are {count(len(rows), 'such group')}" if rows[1:] else "",
            likewise([row["copies"][1] for row in rows]),
            ranks=stages if len(stages) > 1 else (),
            query="SELECT fingerprint, list(name), list(first_rank) FROM latest "
            f"WHERE kind = 'param' AND step = {first['step']} AND std > 0 "
            "GROUP BY fingerprint HAVING count(*) > 1",
        )


IDENTICAL_INIT = Rule(
    "identical_init",
    _find,
    needs=("params",),
    causes=(
        "pipeline stages or chunks that are built from the same seed",
        "layers that are deep copies of one, as in nn.TransformerEncoder",
    ),
)
