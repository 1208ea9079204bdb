"""Where state lies if a trainer's optimizer steps float32 copies of the model's parameters."""

from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from distprobe.probe.model.layouts import FlatRange, flat_layout
from distprobe.probe.model.optimizers import held_by
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.step.events import TrainerEvents
from distprobe.probe.step.update import Storage


class Master(NamedTuple):
    """The copy of this rank's part of one parameter."""

    # The tensor that the torch optimizer holds. It may stand for many parameters, end to end.
    tensor: Tensor
    # Where in that tensor the part begins.
    offset: int
    # Which elements of the parameter they are, or None if this rank has them all.
    part: FlatRange | None
    group: dict[str, Any]


class MasterStorage(Storage):
    """Subclasses give `masters`, by the id of the model's parameter, and the optimizer's state."""

    trainer_reduces = in_parts = True
    masters: Mapping[int, Master]
    states: Mapping[Any, Mapping[str, Any]]

    def groups(self) -> dict[int, dict[str, Any]]:
        # Copies, since the trainer may step its scheduler before the update's last rows are made.
        copies = {id(master.group): master.group for master in self.masters.values()}
        copies = {key: dict(group) for key, group in copies.items()}
        return {key: copies[id(master.group)] for key, master in self.masters.items()}

    def place(self, weight: Weight, values: Tensor) -> Placed:
        """The values of this rank's part of `weight`, with their layout."""
        part, held = self.masters[id(weight.held())].part, weight.held()
        if part is None:
            return values.view(held.shape), weight.layout
        return values, flat_layout(weight.layout, tuple(held.shape), part)

    def cut(self, weight: Weight, like_master: Any) -> Placed | None:
        """The part for `weight` of a tensor that is laid out like its master."""
        master = self.masters[id(weight.held())]
        length = weight.held().numel() if master.part is None else master.part.length
        if not isinstance(like_master, Tensor) or like_master.shape != master.tensor.shape:
            return None
        if like_master.numel() < master.offset + length:
            # Its memory has been freed or swapped out.
            return None
        values = like_master.detach().reshape(-1).narrow(0, master.offset, length)
        return self.place(weight, values)

    def nothing(self, weight: Weight, dtype: torch.dtype) -> Placed:
        """The empty part of a parameter that lies wholly in other ranks' partitions."""
        return self.place(weight, torch.empty(0, dtype=dtype, device=weight.held().device))

    def applied(self, stepping: Container[int], weight: Weight) -> Placed | None:
        master = self.masters[id(weight.held())].tensor
        if id(master) not in stepping:
            return None
        # Transformer Engine's optimizers can take a gradient whose dtype is not its tensor's.
        return self.cut(weight, getattr(master, "decoupled_grad", master.grad))

    def state(self, weight: Weight) -> dict[str, Placed]:
        own = self.states.get(self.masters[id(weight.held())].tensor, {})
        found = {slot: self.cut(weight, state) for slot, state in own.items() if slot != "step"}
        return {slot: placed for slot, placed in found.items() if placed is not None}


@contextmanager
def stepping_in_parts(
    events: TrainerEvents, model: nn.Module | None, optimizer: Any
) -> Iterator[None]:
    """The block is one update, and each step of a torch optimizer in it applies a part."""

    def part_steps(stepping: Any, args: Any, kwargs: Any) -> None:
        # DeepSpeed's Adam for the CPU can be left to unscale and clip, by this factor.
        events.applies(held_by(stepping).keys(), kwargs.get("grad_scale", 1.0))

    with (
        events.updating(model, optimizer, still_scaled=True),
        register_optimizer_step_pre_hook(events.guarded("follow the optimizer", part_steps)),
    ):
        yield
