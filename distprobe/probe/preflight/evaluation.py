"""Reruns a call with every module in eval mode, and looks for dropout that still acts."""

from collections.abc import Iterator
from contextlib import suppress

from distprobe.probe.preflight.checks import Result
from distprobe.probe.preflight.sandbox import DROPOUT, Sandbox
from distprobe.probe.rerun.float64 import CannotCheck


def dropout_in_eval(sandbox: Sandbox) -> Iterator[Result]:
    """A result for the innermost module that drops first, if any does."""
    # A model may take other arguments in eval mode, as a detector does.
    with suppress(CannotCheck):
        rerun = sandbox.run({}, exact=True)
        dropping = [each for each in (*rerun.inner, *rerun.returned) if DROPOUT in each.operators]
        for output in dropping[:1]:
            yield Result("evaluation", 0.0, output, {"dropouts": rerun.operators.count(DROPOUT)})
