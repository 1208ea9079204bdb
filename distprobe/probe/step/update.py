"""One optimizer's step: its parameters, and where their gradients, rates and state lie."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from distprobe.probe.model.layouts import Layout, changed
from distprobe.probe.model.optimizers import groups_of, is_zero, setting, state_of
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.output.rows import ItemLike, Rate, item_of


class Storage:
    """Where plain torch keeps what belongs to a parameter.

    The adapter of a trainer that keeps these in buffers of its own gives a subclass.
    """

    # Whether the trainer reduces the gradients after the backward pass, and says when it has.
    trainer_reduces = False
    # Whether it unscales, clips and applies them a part at a time, once the update has begun.
    in_parts = False

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer
        self._states: Any = None
        self._is_zero = is_zero(optimizer)

    def groups(self) -> dict[int, dict[str, Any]]:
        """The group that sets each parameter's rate, by the id of the model's parameter."""
        return groups_of(self.optimizer)

    def gradient(self, weight: Weight) -> Placed | None:
        return weight.gradient()

    def applied(self, stepping: Container[int], weight: Weight) -> Placed | None:
        """With `in_parts`, the final gradient, if `stepping` has the id of the tensor with it."""
        return None

    def state(self, weight: Weight) -> dict[str, Placed]:
        """This rank's part of each state tensor but the step counter, by its name."""
        if self._states is None:
            self._states = state_of(self.optimizer)
        own = self._states.get(held := weight.held(), {})
        if not own and weight.fsdp and weight.trainable() and held.numel() == 0:
            # FSDP1 gives an empty shard no gradient, so it never gets any state.
            own = dict.fromkeys(next(filter(None, self._states.values()), ()), held)
        found = {}
        for slot, state in own.items():
            if slot == "step" or not isinstance(state, Tensor):
                continue
            if (placed := weight.place_state(state, held)) is not None:
                if self._is_zero and placed[1].layout == "global":
                    placed = placed[0], changed(placed[1], n_replicas=1)
                found[str(slot)] = placed
        return found


@dataclass(frozen=True, eq=False)
class Update:
    """One optimizer's step. Parameters that no optimizer holds get one too, with None."""

    storage: Storage
    # The optimizer's group for each of the parameters that this update is about.
    groups: dict[Weight, dict[str, Any] | None]
    # The loss scale that their gradients still carry.
    scale: float | Tensor | None
    # If a CUDA graph has made the update already, the addresses of the gradients that it left.
    replayed: Container[int] | None = None

    _rates: dict[int, tuple[Rate, Rate]] = field(default_factory=dict)

    @property
    def optimizer(self) -> Any:
        return self.storage.optimizer

    def among(self, weights: Sequence[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight in self.groups]

    def item(
        self,
        weight: Weight,
        placed: tuple[Tensor | None, Layout],
        slot: str = "",
        scale: float | Tensor | None = None,
        like: Tensor | None = None,
    ) -> ItemLike:
        """A row about `weight` that carries its group's learning rate and epsilon."""
        group = self.groups[weight]
        if (rates := self._rates.get(id(group))) is None:
            rates = self._rates[id(group)] = (setting(group, "lr"), setting(group, "eps"))
        return item_of(weight, placed, slot, scale, rates, like)
