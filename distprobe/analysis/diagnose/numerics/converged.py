"""Tells gradients that are small because the job has little left to learn."""

from distprobe.analysis.diagnose.context import RuleContext


def has_converged(context: RuleContext, step: int) -> bool:
    """Whether the loss is far below its first value from `step` on."""
    return any(row["converged"] for row in context.rows("numerics/converged", step=step))
