"""The result of comparing two runs."""

from dataclasses import dataclass, field

import pyarrow as pa

_TEXT = pa.dictionary(pa.int32(), pa.string())

# From the mildest to the worst. The first three say nothing about the runs.
STATUSES = ("incomplete", "pooled", "noise", "identical", "close", "diverged")
INCOMPLETE, POOLED, NOISE, IDENTICAL, CLOSE, DIVERGED = range(len(STATUSES))

TENSORS = pa.schema(
    [
        ("step", pa.int64()),
        *((name, _TEXT) for name in ("kind", "name", "slot", "status")),
        *((name, pa.float64()) for name in ("distance", "cosine", "tolerance")),
        *((name, pa.float64()) for name in ("rms_a", "rms_b", "mean_a", "mean_b")),
    ]
)
SIMILARITIES = pa.schema(
    [
        ("step", pa.int64()),
        # Without wrappers' prefixes, and as msprobe writes it.
        *((name, pa.string()) for name in ("name", "param_name")),
        *((name, pa.int64()) for name in ("equal", "numel")),
        ("similarity", pa.float64()),
    ]
)
# The `param_name` of a step's total, whose `name` is null.
TOTAL = "summary"


@dataclass(frozen=True)
class Difference:
    """One tensor at one step, in which the two runs differ."""

    step: int
    kind: str
    name: str
    slot: str
    # |a - b| / max(|a|, |b|), or None if the shapes differ.
    distance: float | None
    cosine: float | None
    tolerance: float | None
    message: str


@dataclass(frozen=True)
class Comparison:
    """Two runs side by side. Names are those of the first run."""

    # "identical", "close" or "diverged".
    verdict: str
    # The first tensor that diverged, if any did.
    first: Difference | None
    # The first tensor whose bits differ, however little.
    first_unequal: Difference | None
    # A row for each tensor and step, in the order of execution.
    tensors: pa.Table = field(repr=False)
    # A row for each tensor: its first, last and largest distance, and its worst status.
    overview: pa.Table = field(repr=False)
    only_a: tuple[str, ...] = ()
    only_b: tuple[str, ...] = ()
    # What was not compared, and what else may explain the difference.
    notes: tuple[str, ...] = ()
    # For each gradient whose directions both runs saved: the share that are equal.
    similarities: pa.Table = field(default_factory=SIMILARITIES.empty_table, repr=False)
    # If both runs have rows of the `operators` probe, the first operator whose result differs.
    first_operator: Difference | None = None
