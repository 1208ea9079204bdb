"""The table of rules. Within a step, and among warnings, an earlier line is nearer the root."""

from distprobe.analysis.diagnose import non_finite
from distprobe.analysis.diagnose.case import Rule

RULES: tuple[Rule, ...] = (non_finite.NON_FINITE,)
