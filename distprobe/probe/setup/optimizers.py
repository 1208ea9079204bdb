"""Follows what optimizers are given: their parameters, their rates and each pass's gradients."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from inspect import isfunction
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import local_values
from distprobe.probe.model.optimizers import held_by, state_of
from distprobe.probe.model.weights import Weight
from distprobe.probe.model.wrappers import join_name
from distprobe.probe.setup.facts import Fact

_SAMPLED, _ELEMENTS = 6, 2**16
# A rate under this share of its peak has as good as stopped training.
_LOW = 1e-3
_MOST_TALLIES = 16


def _decayed_exempt(
    optimizer: Any, weights: Sequence[Weight], models: Iterable[Model]
) -> list[str]:
    """What a model exempts from weight decay, and an optimizer that does exempt others decays."""
    groups = held_by(optimizer)
    if all(group.get("weight_decay") for group in optimizer.param_groups):
        return []
    exempt = {
        join_name(model.key, name)
        for model in models
        if (listed := getattr(type(model.inner), "no_weight_decay", None)) and isfunction(listed)
        for name in listed(model.inner)
    }
    found = (w for w in weights if w.name in exempt and id(w.held()) in groups)
    return [w.name for w in found if groups[id(w.held())].get("weight_decay")][:_SAMPLED]


def described(
    optimizer: Any, weights: Sequence[Weight], others: Iterable[Any], models: Iterable[Model]
) -> Fact:
    """`others` have already stepped on the same backward pass."""
    names = {id(weight.held()): weight.name for weight in reversed(weights)}
    held = Counter(id(p) for group in optimizer.param_groups for p in group["params"])
    taken = {id(p) for other in others for group in other.param_groups for p in group["params"]}
    return {
        "type": type(optimizer).__name__,
        "twice": [names[key] for key, n in held.items() if n > 1 and key in names][:_SAMPLED],
        "shared": [names[key] for key in held if key in taken and key in names][:_SAMPLED],
        "decayed": _decayed_exempt(optimizer, weights, models),
    }


def first_state(optimizer: Any, weights: Sequence[Weight]) -> Fact | None:
    """The step count and second moments with which an optimizer like Adam comes to training."""
    states = state_of(optimizer)
    for weight in sampled(weights):
        state = states.get(weight.held(), {})
        steps, moments = state.get("step"), state.get("exp_avg_sq")
        if isinstance(steps, Tensor) and isinstance(moments, Tensor):
            steps, moments = local_values(steps), local_values(moments)
            if torch_private.is_plain(moments) and moments.numel() and steps.numel() == 1:
                return {"name": weight.name, "steps": steps.reshape(()), "highest": moments.max()}
    return None


def sampled(weights: Sequence[Weight]) -> list[Weight]:
    """A few of the trainable parameters, the last first."""
    trainable = [weight for weight in reversed(weights) if weight.trainable()]
    return trainable[:: max(1, -(-len(trainable) // _SAMPLED))]


def sizes(weights: Sequence[Weight], gradients: bool) -> Tensor | None:
    """The norm of a part of each one's gradient or values, which is 0 if it has none."""
    norms: list[Tensor | None] = []
    for weight in weights:
        placed = weight.gradient() if gradients else weight.value()
        tensor = None if placed is None else placed[0]
        if tensor is None or not (torch_private.is_plain(tensor) and tensor.is_contiguous()):
            norms.append(None)
        elif tensor.untyped_storage().size() and tensor.is_floating_point():
            flat = tensor.detach().view(-1)
            norms.append(flat[:: len(flat) // _ELEMENTS | 1].double().norm())
        else:
            norms.append(None)
    if (like := next((norm for norm in norms if norm is not None), None)) is None:
        return torch.zeros(len(weights), device="cpu") if weights else None
    zero = torch.zeros_like(like)
    return torch.stack([zero if n is None or n.device != like.device else n for n in norms])


def _highest(values: Iterable[Any]) -> float | None:
    """The highest of the rates that can be read without waiting for a device."""
    known = [v for v in values if isinstance(v, int | float) or getattr(v, "is_cpu", False)]
    return max(map(float, known), default=None)


class Rebuilds:
    """Notices an optimizer that takes over the very parameters of an earlier one."""

    def __init__(self) -> None:
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        # By the module of an optimizer's last parameter: that optimizer's class and size.
        self._last: weakref.WeakKeyDictionary[Any, tuple[type, int]]
        self._last = weakref.WeakKeyDictionary()

    def is_new(self, optimizer: Any) -> bool:
        return optimizer not in self._known

    def replaces(self, optimizer: Any, held: Sequence[Weight]) -> Fact | None:
        """A fact if it starts with no state, where the one before it was just like it."""
        self._known.add(optimizer)
        if not held or (owner := held[-1].owner()) is None:
            return None
        earlier = self._last.get(owner)
        self._last[owner] = type(optimizer), len(held)
        groups = optimizer.param_groups
        has_moments = any("betas" in group or group.get("momentum") for group in groups)
        if earlier != self._last[owner] or not has_moments:
            return None
        if getattr(optimizer, "state", True):
            return None
        return {"name": held[-1].name, "type": type(optimizer).__name__}


class Rates:
    """Keeps a few numbers about the course of each learning rate, and of each scheduler."""

    def __init__(self) -> None:
        self._of: weakref.WeakKeyDictionary[Any, Fact] = weakref.WeakKeyDictionary()
        self._tallies: list[Fact] = []

    def _tally(self, holder: Any, fact: str, step: int, rate: float) -> Fact | None:
        if (tally := self._of.get(holder)) is None and len(self._tallies) < _MOST_TALLIES:
            tally = {"fact": fact, "step": step, "type": type(holder).__name__, "first": rate}
            tally |= {"last": rate, "peak": rate, "updates": 0, "changes": 0, "low_since": None}
            self._of[holder] = tally
            self._tallies.append(tally)
        if tally is not None:
            tally["changes"] += rate != tally["last"]
            tally["updates"] += 1
            tally.update(last=rate, last_step=step, peak=max(rate, tally["peak"]))
        return tally

    def stepped(self, optimizer: Any, step: int, name: str | None) -> None:
        groups = optimizer.param_groups
        if (rate := _highest(group.get("lr") for group in groups)) is None:
            return
        if (tally := self._tally(optimizer, "rate", step, rate)) is None:
            return
        tally["name"] = tally.get("name") or name
        tally["base"] = _highest(group.get("initial_lr") for group in groups)
        if not tally["peak"]:
            tally["starts_at_zero"] = tally["updates"]
        if rate >= _LOW * tally["peak"]:
            tally["low_since"] = None
        elif tally["low_since"] is None:
            tally["low_since"] = step

    def step_ended(self, schedulers: Iterable[Any], step: int) -> None:
        for scheduler in schedulers:
            rate = _highest(torch_private.last_rates(scheduler))
            if rate is None or (tally := self._tally(scheduler, "scheduler", step, rate)) is None:
                continue
            position = getattr(scheduler, "last_epoch", None)
            if isinstance(position, int):
                tally.setdefault("started_at", position)
                tally["position"] = position
                period = vars(scheduler).get("T_max")
                if isinstance(period, int) and position > period:
                    tally.setdefault("overran", step)
                    tally["period"] = period

    def facts(self) -> Iterator[Fact]:
        return map(dict, self._tallies)
