"""Judges computed tensors against a float64 rerun, by the error that their dtype explains."""

import math
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from distprobe.probe.output.recorder import quietly
from distprobe.probe.rerun.float64 import CannotCheck, Float64, Trace

# An element may be off by this many standard deviations of the noisy runs.
SIGMAS = 8
# How many noisy runs have been made at each point where checking may stop. One is enough to pass
# nearly every correct result. A result needs 16 to fail, or 48 if it is within NEAR_MISS times its
# tolerance.
SAMPLES = (1, 4, 16, 48)
NEAR_MISS = 4

Compute = Callable[[Float64], Mapping[str, Tensor]]
_thread = threading.local()


@dataclass(frozen=True, eq=False)
class Verdict:
    slot: str
    actual: Tensor
    reference: Tensor
    tolerance: Tensor
    # The least precise dtype that the computation went through.
    dtype: torch.dtype

    def error(self) -> Tensor:
        """The actual values minus the reference. Equal infinities and NaNs are no error."""
        actual, reference = self.actual.double(), self.reference
        same = (actual == reference) | (actual.isnan() & reference.isnan())
        return (actual - reference).masked_fill_(same, 0)

    def worst(self) -> tuple[float, list[int]]:
        """The largest ratio of an element's error to its tolerance, and that element's index."""
        ratio = (self.error().abs_() / self.tolerance).nan_to_num_(math.inf, math.inf)
        ratio.masked_fill_(self.tolerance.isinf(), 0)
        index = torch.unravel_index(ratio.argmax(), ratio.shape)
        return float(ratio.max()), [int(place) for place in index]


def rerunning() -> bool:
    return getattr(_thread, "rerunning", False)


def _run(compute: Compute, trace: Trace, seed: int | None) -> dict[str, Tensor]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        # Activation checkpointing counts the tensors that are saved under its own hooks.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
        for device in filter(torch.is_autocast_enabled, ("cuda", "cpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        stack.callback(setattr, _thread, "rerunning", False)
        _thread.rerunning = True
        try:
            with Float64(trace, seed) as arithmetic:
                results = compute(arithmetic)
        except Exception as error:
            cause = str(error).partition("\n")[0][:200]
            raise CannotCheck(f"its float64 rerun raised {type(error).__name__}: {cause}") from None
    return {slot: result.detach().to_dense().double() for slot, result in results.items()}


def _deviation(variance: Tensor) -> Tensor:
    """Each element's standard deviation, raised to what its row and column suggest.

    With few noisy runs, a single element's variance can be near zero by chance.
    """
    table = variance.nan_to_num(0, 0).reshape(-1, variance.shape[-1] if variance.ndim else 1)
    table = table.squeeze(1).unsqueeze(0) if table.shape[1] == 1 else table
    rows, columns = table.mean(1, keepdim=True), table.mean(0, keepdim=True)
    if len(table) > 1:
        rows = torch.maximum(rows.minimum(columns), (rows / rows.mean() * columns).nan_to_num_(0))
    smooth = rows.expand_as(table).reshape(variance.shape)
    return variance.nan_to_num(math.inf, math.inf).maximum(smooth).sqrt()


def _tolerance(actual: Tensor, reference: Tensor, variance: Tensor, trace: Trace) -> Tensor:
    size = reference.abs()
    tolerance = SIGMAS * _deviation(variance) + 2 * trace.unit * size + trace.smallest
    # A value beyond the dtype's range may be infinite or saturated.
    beyond = (size + tolerance >= trace.largest) & (actual.double().abs() >= trace.largest * 0.99)
    return tolerance.masked_fill(beyond | ~reference.isfinite(), math.inf)


def judge(
    compute: Compute,
    actuals: Mapping[str, Tensor],
    trace: Trace,
    allowances: Mapping[str, Tensor] | None = None,
) -> list[Verdict]:
    """A verdict on each of `actuals` that `compute` has a reference for."""
    with quietly():
        exact = _run(compute, trace, None)
        verdicts = []
        for slot, actual in actuals.items():
            if slot in exact and exact[slot].shape != actual.shape:
                shapes = f"{list(actual.shape)}, and its reference {list(exact[slot].shape)}"
                raise CannotCheck(f"its {slot} has the shape {shapes}")
            if slot in exact and actual.numel():
                verdicts.append(Verdict(slot, actual, exact[slot], exact[slot], trace.dtype))
        squares = {verdict.slot: torch.zeros_like(verdict.reference) for verdict in verdicts}
        done, worst = 0, 0.0
        for samples in SAMPLES if verdicts else ():
            for seed in range(done, samples):
                noisy = _run(compute, trace, seed)
                for slot, total in squares.items():
                    total += (noisy[slot] - exact[slot]).square_()
            for n, verdict in enumerate(verdicts):
                variance = squares[verdict.slot] / samples
                tolerance = _tolerance(verdict.actual, verdict.reference, variance, trace)
                if allowances:
                    tolerance += allowances[verdict.slot]
                verdicts[n] = replace(verdict, tolerance=tolerance)
            done, worst = samples, max(verdict.worst()[0] for verdict in verdicts)
            if worst <= 1 or (worst > NEAR_MISS and samples >= SAMPLES[-2]):
                break
        if worst > 1 and trace.unstable:
            raise CannotCheck(
                "it sorts, rounds or compares values that rounding can tip either way"
            )
        if math.isinf(worst) and any(peak > trace.largest / 2 for peak in trace.peaks):
            raise CannotCheck("its values overflowed the dtype")
        return verdicts
