"""What a probe implements: the moments of a step at which it may act."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import Tensor

from distprobe.probe.model.optimizers import setting
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.output.rows import Item

if TYPE_CHECKING:
    from distprobe.probe.session import Session


@dataclass(frozen=True, eq=False)
class Update:
    """One optimizer's step. Parameters that no optimizer holds get one too, with None."""

    optimizer: Any
    # The optimizer's group for each of the parameters that this update is about.
    groups: dict[Weight, dict[str, Any] | None]
    # The loss scale that their gradients still carry.
    scale: float | Tensor | None

    _rates: dict[int, tuple[float | None, float | None]] = field(default_factory=dict)

    def among(self, weights: Sequence[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight in self.groups]

    def item(
        self,
        weight: Weight,
        placed: Placed,
        slot: str = "",
        scale: float | Tensor | None = None,
        like: Tensor | None = None,
    ) -> Item:
        group = self.groups[weight]
        if (rates := self._rates.get(id(group))) is None:
            rates = self._rates[id(group)] = (setting(group, "lr"), setting(group, "eps"))
        return Item(weight.name, *placed, slot, weight.module_type, scale, *rates, like)


class Collector:
    """The base of the probes. Only `plan`, `prepare` and `close` are called on an idle step."""

    def __init__(self, session: "Session") -> None:
        self.session = session

    def plan(self) -> None:
        """The models or the selection have changed: install the hooks that stay."""

    def prepare(self, kinds: frozenset[str]) -> None:
        """The coming step captures these kinds of row, which may be none."""

    def begin(self) -> None:
        """A captured step starts, before its first forward."""

    def before_update(self, update: Update) -> None:
        """An optimizer is about to apply the gradients."""

    def after_update(self, update: Update) -> None:
        """It has applied them, or GradScaler has skipped it."""

    def end(self) -> None:
        """A captured step is over, and whatever the job does to the weights after it is done."""

    def close(self) -> None:
        """Remove every hook, and warn of those that never fired."""
