"""One parameter's optimizer step, done again in float64."""

import inspect
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from distprobe import reference
from distprobe.probe.model.optimizers import is_zero
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.probe.rerun.copies import require_room
from distprobe.probe.rerun.float64 import CannotCheck, Float64, Trace
from distprobe.probe.rerun.tolerance import Verdict, judge

_ELEMENTWISE = (
    *("ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam"),
    *("RMSprop", "Rprop", "SGD"),
)
_ON_WHOLE_TENSORS = ("Adafactor", "Muon")
# Fused kernels compute 1 - beta and the bias corrections in float32, losing four digits.
_SCALAR_ERROR = 2e-4


def stepping(optimizer: Any) -> Any:
    """The optimizer that updates this rank's weights. ZeroRedundancyOptimizer wraps it."""
    return optimizer.optim if is_zero(optimizer) else optimizer


def standard_class(optimizer: Any) -> Any:
    """The class of torch's that `optimizer` is, or derives from."""
    for kind in type(optimizer).__mro__:
        if kind.__name__ in (*_ELEMENTWISE, *_ON_WHOLE_TENSORS):
            if kind is getattr(torch.optim, kind.__name__, None):
                return kind
    raise CannotCheck("its step has no float64 reference")


def _values(optimizer: Any, weight: Weight) -> dict[str, Any]:
    """This rank's part of the parameter and of its state."""
    values: dict[str, Any] = {"param": weight.value()[0].detach()}  # type: ignore[index]
    held = weight.held()
    for key, state in optimizer.state.get(held, {}).items():
        is_shaped = isinstance(state, Tensor) and state.ndim
        placed = weight.place_state(state, held) if is_shaped else None
        values[key] = state if placed is None else placed[0]
    return values


def _copied(values: dict[str, Any], wide: bool = False) -> dict[str, Any]:
    def copy(x: Tensor) -> Tensor:
        return x.to(torch.float64 if wide and x.is_floating_point() else x.dtype, copy=True)

    return {key: copy(x) if isinstance(x, Tensor) else x for key, x in values.items()}


@dataclass(frozen=True, eq=False)
class PendingStep:
    """Copies of one parameter, its gradient and its state, from before the optimizer's step."""

    weight: Weight
    kind: Any
    group: dict[str, Any]
    before: dict[str, Any]
    gradient: Tensor
    # The loss scale that the gradient still carries.
    scale: float

    def _compute(self, arithmetic: Float64) -> dict[str, Tensor]:
        state, group = _copied(self.before, wide=True), dict(self.group)
        param, gradient = state.pop("param"), self.gradient.double() / self.scale
        decoupled = self.kind is torch.optim.AdamW
        if decoupled and not (group["amsgrad"] or group["maximize"]):
            moments = [state.get(key, torch.zeros_like(param)) for key in ("exp_avg", "exp_avg_sq")]
            keys = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay")}
            step = float(self.before.get("step", 0)) + 1
            results = reference.adamw_step(param, gradient, moments[0], moments[1], step, **keys)
            return dict(zip(("param", "exp_avg", "exp_avg_sq"), results, strict=True))
        param.grad = gradient
        group |= {key: False for key in ("foreach", "fused", "capturable") if key in group}
        twin = object.__new__(self.kind)
        vars(twin).update(defaults=group, param_groups=[{**group, "params": [param]}])
        twin.state = defaultdict(dict, {param: state})
        # Unwrapped, the step runs no hooks.
        inspect.unwrap(self.kind.step)(twin)
        return {"param": param} | {k: v for k, v in state.items() if isinstance(v, Tensor)}

    def judge(self, optimizer: Any, may_be_skipped: bool) -> list[Verdict]:
        after = _values(optimizer, self.weight)
        if may_be_skipped and torch.equal(after["param"], self.before["param"]):
            return []
        actuals = {
            key: value
            for key, value in after.items()
            if isinstance(value, Tensor) and (value.ndim or key == "param")
        }
        allowances = {
            key: _SCALAR_ERROR * (value.double() - self.before.get(key, 0)).abs().nan_to_num(0, 0)
            for key, value in actuals.items()
        }
        trace = Trace({value.dtype for value in actuals.values()}, slack=1)
        return judge(self._compute, actuals, trace, allowances)


def prepare_step(
    optimizer: Any, weight: Weight, group: Any, scale: Any, budget: DeviceBudget
) -> PendingStep | None:
    """Copy what the optimizer is about to use for `weight`, unless it will leave it alone."""
    kind, gradient = standard_class(optimizer), weight.gradient()
    if weight.held().grad is None or gradient is None or not gradient[0].numel():
        return None
    if kind.__name__ in _ON_WHOLE_TENSORS and gradient[1].region is not None:
        raise CannotCheck("its step needs whole parameters, and they are sharded")
    if gradient[0].layout != torch.strided or gradient[0].is_complex():
        raise CannotCheck("some of its gradients are sparse or complex")
    if gradient[1].layout == "partial":
        raise CannotCheck("it communicates with other ranks")

    def number(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(number, value))
        return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value

    settings = {key: number(value) for key, value in group.items() if key != "params"}
    values = _values(optimizer, weight)
    tensors = [gradient[0], *(value for value in values.values() if isinstance(value, Tensor))]
    require_room(budget, gradient[0], sum(tensor.numel() for tensor in tensors))
    step = PendingStep(
        weight, kind, settings, _copied(values), gradient[0].clone(), float(scale or 1)
    )
    budget.hold(step, sum(tensor.nbytes for tensor in tensors if not tensor.is_cpu))
    return step
