"""`underflow` and `overflow_risk`: values at either end of their dtype's range."""

from collections.abc import Iterator

from distprobe.analysis.diagnose.context import Limits, Rule, RuleContext, finding
from distprobe.analysis.diagnose.findings import Finding
from distprobe.analysis.diagnose.numerics.converged import has_converged
from distprobe.analysis.diagnose.wording import on_ranks, over_steps, tensor
from distprobe.format.wording import count


def _underflow(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in context.rows("numerics/underflow", limits) if context.has_float16 else ():
        if has_converged(context, row["step"]):
            return
        scale = "no loss scale"
        if row["loss_scale"] is not None:
            scale = f"a loss scale of {row['loss_scale']:g}"
            if row["top_scale"] > row["loss_scale"]:
                scale += f", down from {row['top_scale']:g}"
        yield finding(
            row,
            "warning",
            f"{tensor(row)} underflows float16, with {scale}",
            f"{row['zeros']:.0%} of it is zero, and {row['subnormal']:.0%} of the rest is under "
            "6.1e-05, where float16 starts to lose digits",
            f"this holds for {row['n_low']:,} of {count(row['n_tensors'], 'non-zero tensor')}, in "
            f"{count(row['n_steps'], 'captured step')}",
            query=over_steps(row, "loss_scale, abs_mean, n_zero / numel AS zeros, hist_exp[1]"),
        )


def _overflow_risk(context: RuleContext, limits: Limits) -> Iterator[Finding]:
    for row in context.rows("numerics/overflow_risk", limits):
        yield finding(
            row,
            "warning",
            f"{tensor(row)} reaches {row['top']:.5g}{on_ranks(row['ranks'])}, and {row['format']} "
            f"ends at {row['largest']:.5g}",
            f"outputs are this close in {count(row['n_steps'], 'captured step')}, and peak at "
            f"{row['peak']:.5g}",
            query=over_steps(row, "dtype, min, max, rms"),
        )


UNDERFLOW = Rule(
    "underflow",
    _underflow,
    needs=("grads|activation_grads|local_grads|unclipped_grads",),
    causes=(
        "float16 with no GradScaler; add one, or use bfloat16",
        "repeated overflows have driven the loss scale down, or it was set too low",
    ),
    explains=("no_gradient", "not_updated", "vanishing", "spike", "outlier_rank"),
    limits={"share": 0.5, "tensors": 0.25},
)
OVERFLOW_RISK = Rule(
    "overflow_risk",
    _overflow_risk,
    needs=("activations",),
    causes=(
        "a model that was trained in bfloat16 or float32 and now runs in float16",
        "logits or a residual stream that have grown",
    ),
    explains=("spike", "growth", "outlier_rank", "vanishing", "underflow"),
    limits={"share": 0.25},
)
