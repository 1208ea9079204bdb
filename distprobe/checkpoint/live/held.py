"""What the ranks held at a save, as analysis/saved.sql gives it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from distprobe.checkpoint.formats.stored import ITEM_SIZES
from distprobe.checkpoint.manifest.records import TensorRecord

# The step of the weights that have had no update.
BEFORE_TRAINING = -1


@dataclass(frozen=True)
class LiveTensor:
    """A tensor that one pipeline stage held at a save."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: str
    # One for each replica that differs. Empty if a piece was not recorded.
    fingerprints: tuple[str, ...]
    l2: float | None
    # The model that it belongs to, and the last step whose update it has had.
    model: str | None
    step: int
    # Its fingerprints after some earlier steps.
    earlier: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    # Whether the save was given other memory than this tensor's. None if the job reported the save.
    copied: bool | None = None
    # Whether it is another's values in the narrower dtype of the save, and so has no `earlier`.
    cast: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def fits(self, tensor: TensorRecord) -> bool:
        # FSDP1 may know a parameter only as flat.
        return self.shape in (tensor.shape, (tensor.numel,))

    def at(self, step: int | None) -> tuple[str, ...]:
        """Its fingerprints after an earlier step, or with None at the save."""
        return self.fingerprints if step is None else self.earlier.get(step, ())

    @property
    def every_fingerprint(self) -> set[str]:
        return set(self.fingerprints).union(*self.earlier.values())


Live = Mapping[str, list[LiveTensor]]


def live_tensors(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[LiveTensor]]:
    live, seen = defaultdict(list), set()
    for row in sorted(rows, key=lambda row: -ITEM_SIZES.get(row["dtype"], 0)):
        tensor = LiveTensor(
            name=row["name"],
            dtype=row["dtype"],
            shape=tuple(row["global_shape"] or ()),
            layout=row["layout"],
            fingerprints=tuple(row["fingerprints"] or ()),
            l2=row["l2"],
            model=row["saved_from"],
            step=row["step"] if row["weights_step"] is None else row["weights_step"],
            earlier={each["step"]: tuple(each["fingerprints"]) for each in row["earlier"] or ()},
            copied=row["saved_copy"],
            cast=(row["name"], row["first_rank"]) in seen,
        )
        seen.add((row["name"], row["first_rank"]))
        live[tensor.name].append(tensor)
    return dict(live)


class FirstSteps:
    """Dates the live weights of a job that has loaded earlier ones, as many do with their best."""

    def __init__(self) -> None:
        # For the hash of a model's fingerprints, the first step at which a save had them.
        self._seen: dict[int, int] = {}

    def date(self, live: Live) -> Live:
        """`live`, with the first step at which each model was so. Give the saves in order."""
        models = defaultdict(list)
        for held in live.values():
            for one in held:
                if not one.cast:
                    models[one.model].append(one)
        first = {}
        for model, tensors in models.items():
            if all(one.fingerprints for one in tensors):
                known = {step for one in tensors for step in one.earlier}
                steps = [step for step in known if all(_was_so(one, step) for one in tensors)]
                content = hash(frozenset((one.name, one.fingerprints) for one in tensors))
                first[model] = self._seen.setdefault(content, min([tensors[0].step, *steps]))
        return {
            name: [replace(one, step=first.get(one.model, one.step)) for one in held]
            for name, held in live.items()
        }


def _was_so(one: LiveTensor, step: int) -> bool:
    return not set(one.fingerprints).isdisjoint(one.at(step))
