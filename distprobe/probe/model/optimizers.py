"""The optimizers that train the probed models."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.model.layouts import local_values
from distprobe.stats.transfer import HostCopy, number_to_host


def innermost(optimizer: Any) -> Any:
    """The optimizer inside a trainer's wrapper, whose own `step` runs no hooks."""
    # Megatron's chain of several optimizers raises if it is asked for the one inside it.
    while len(getattr(optimizer, "chained_optimizers", [None])) == 1:
        if (inner := getattr(optimizer, "optimizer", None)) in (None, optimizer):
            break
        optimizer = inner
    return optimizer


def held_by(optimizer: Any) -> dict[int, dict[str, Any]]:
    """The group of each of its parameters, by the parameter's id."""
    return {id(tensor): group for group in optimizer.param_groups for tensor in group["params"]}


def is_zero(optimizer: Any) -> bool:
    """Whether each parameter's state lives on one rank only."""
    sharded = torch_private.loaded("torch.distributed.optim", "ZeroRedundancyOptimizer")
    return isinstance(optimizer, sharded)


def inner_optimizers(optimizer: Any, outer: tuple[int, ...] = ()) -> list[Any]:
    """The torch optimizers to which `optimizer` hands its work on, outermost first."""
    if hasattr(optimizer, "chained_optimizers"):
        links = map(innermost, optimizer.chained_optimizers)
        return [link for link in links if isinstance(link, torch.optim.Optimizer)]
    found, outer = [], (*outer, id(optimizer))
    for name, value in getattr(optimizer, "__dict__", {}).items():
        if name in ("state", "param_groups", "defaults"):
            continue
        members = value.values() if type(value) is dict else value
        for member in members if type(value) in (list, tuple, dict) else (value,):
            if isinstance(member, torch.optim.Optimizer) and id(member) not in outer:
                found += [member, *inner_optimizers(member, outer)]
    return found


def groups_of(optimizer: Any) -> dict[int, dict[str, Any]]:
    """Like `held_by`, with the groups whose rates are applied where optimizers wrap each other.

    Those are the inner ones, unless the outer one copies its own rates to them as it steps.
    ZeroRedundancyOptimizer does, and so must a wrapper that alone has a scheduler.
    """
    groups = held_by(optimizer)
    for inner in [] if is_zero(optimizer) else inner_optimizers(optimizer):
        for key, group in held_by(inner).items():
            if "initial_lr" in group or "initial_lr" not in groups.get(key, ()):
                groups[key] = group
    return groups


def state_of(optimizer: Any) -> Any:
    """Each parameter's state, with that of the optimizers inside `optimizer`."""
    if not (inner := inner_optimizers(optimizer)):
        return optimizer.state
    merged: dict[Any, dict[str, Any]] = {}
    for each in (optimizer, *inner):
        for parameter, state in getattr(each, "state", {}).items():
            if isinstance(state, dict):
                merged[parameter] = merged.get(parameter, {}) | state
    return merged


def setting(group: dict[str, Any] | None, key: str) -> float | HostCopy | None:
    """A group's `lr` or `eps`. One that lies on a GPU is sent to the host without waiting."""
    value = None if group is None else group.get(key)
    if isinstance(value, int | float) or (isinstance(value, Tensor) and value.is_cpu):
        return float(value)
    return number_to_host(value) if isinstance(value, Tensor) and value.is_cuda else None


def restored_steps(optimizer: Any) -> int | None:
    """How many steps the optimizer's state says that it has taken."""
    states = [state for state in state_of(optimizer).values() if "step" in state]
    counts = [state["step"] for state in states]
    counts += [group["step"] for group in optimizer.param_groups if "step" in group]
    counts = [count for count in counts if isinstance(count, int | float | Tensor)]
    if not counts:
        return None
    steps = max(int(local_values(n).max() if isinstance(n, Tensor) else n) for n in counts)
    if steps == 1 and states:
        # Distributed checkpointing fills a new optimizer's state by a step on zero gradients.
        moments = [v for state in states for key, v in state.items() if key != "step"]
        if not any(torch.is_tensor(moment) and local_values(moment).any() for moment in moments):
            return 0
    return steps


class Optimizers:
    """An ordered set that does not keep a replaced optimizer, and its state, alive."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []

    def add(self, optimizer: Any) -> None:
        if optimizer not in self:
            self._references = [*map(weakref.ref, self), weakref.ref(optimizer)]

    def __iter__(self) -> Iterator[Any]:
        return (alive for reference in self._references if (alive := reference()) is not None)

    def __bool__(self) -> bool:
        return any(True for _ in self)
