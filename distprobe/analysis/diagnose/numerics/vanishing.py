"""`vanishing`: gradients that die with depth, or sink to the optimizer's epsilon."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.numerics.converged import has_converged
from distprobe.analysis.diagnose.wording import likewise, over_tensors, tensor
from distprobe.format.wording import count


def _find(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in context.rows("numerics/vanishing_depth", limits):
        if has_converged(context, row["step"]):
            continue
        yield finding(
            row,
            "warning",
            f"gradients die with depth: that of {row['name']} is {row['rms'] / row['top_rms']:.1g} "
            f"times that of {row['top_name']}",
            f"their rms falls steadily over {row['n']:,} weights, from {row['top_rms']:.3g} to "
            f"{row['rms']:.3g}",
            query=over_tensors(row, "rms, abs_max"),
        )
        return
    kind = "grad" if "grad" in context.kinds else "optimizer_state"
    rows = context.rows("numerics/vanishing_eps", limits, kind=kind)
    late = {step for step in {row["step"] for row in rows} if has_converged(context, step)}
    rows = [row for row in rows if row["step"] not in late]
    # Queries and keys often start out near eps, so a few weights must be far below it.
    if len(rows) < 0.4 * max((row["n_weights"] for row in rows), default=0):
        rows = [row for row in rows if 20 * row["size"] < limits["eps"] * row["eps"]]
    for first in rows[:1]:
        yield finding(
            first,
            "warning",
            f"{tensor(first)} is down to the optimizer's epsilon, which damps its updates",
            f"its typical size is {first['size']:.3g}, and eps is {first['eps']:g}",
            f"this holds for {len(rows):,} of {count(first['n_weights'], 'weight')}",
            likewise(rows),
            causes=(
                "a loss that is scaled down, or a model so large that eps should be smaller",
                "a saturated softmax or activation, or a branch that is scaled to nearly nothing",
            ),
            query=over_tensors(first, "slot, rms, eps"),
        )


VANISHING = Rule(
    "vanishing",
    _find,
    needs=("grads|optimizer",),
    causes=(
        "saturating activations, or an initialisation that is too small",
        "a deep stack with no residual connections or normalisation",
    ),
    explains=("no_gradient", "not_updated"),
    limits={"ratio": 1e-3, "eps": 2},
)
