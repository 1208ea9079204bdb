"""What the ranks held at a save, as analysis/saved.sql gives it."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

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
    live = defaultdict(list)
    for row in rows:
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
        )
        live[tensor.name].append(tensor)
    return dict(live)
