"""The distance between two saved tensors: exact from files, or estimated from sketches."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from distprobe.checkpoint.formats.stored import StoredTensor
from distprobe.checkpoint.manifest.records import TensorRecord


@dataclass(frozen=True)
class Distance:
    """`distance` is ‖a - b‖ / ‖a‖, or 1 if `a` is zero and `b` is not.

    It is None where it has no meaning: the shapes differ, the NaNs and infinities do, or the
    elements are packed codes.
    """

    distance: float | None = None
    l2_distance: float | None = None
    exact: bool = False
    max_abs: float | None = None
    n_changed: int | None = None
    first_changed: tuple[int, ...] | None = None


def _relative(l2: float, a: TensorRecord) -> tuple[float | None, float | None]:
    if a.l2 is None and a.min is not None:
        return None, None
    distance = l2 / a.l2 if a.l2 else float(l2 > 0)
    return (distance, l2) if math.isfinite(distance) and math.isfinite(l2) else (None, None)


def estimate(a: TensorRecord, b: TensorRecord) -> Distance:
    comparable = (a.shape, a.n_nan, a.n_inf) == (b.shape, b.n_nan, b.n_inf)
    if not (comparable and a.sketch and b.sketch and len(a.sketch) == len(b.sketch)):
        return Distance()
    return Distance(*_relative(math.dist(a.sketch, b.sketch), a))


def measure(
    record: TensorRecord, a: StoredTensor, b: StoredTensor, advance: Callable[[int], None]
) -> Distance:
    """The exact distance, from reading both tensors again. `record` gives the norm of `a`."""
    import numpy as np
    import torch

    from distprobe.checkpoint.read.stream import chunks

    if a.shape != b.shape:
        return Distance()
    l2 = max_abs = 0.0
    n_changed, start, first = 0, 0, None
    for x, y in zip(chunks(a), chunks(b), strict=True):
        wide = torch.complex128 if x.is_complex() or y.is_complex() else torch.float64
        if x.dtype == y.dtype:
            # By bits: 0 differs from -0, and a NaN equals itself.
            size = x.element_size()
            bits = [t.view(torch.uint8).numpy().view(f"u{min(size, 8)}") for t in (x, y)]
            differs = torch.from_numpy((bits[0] != bits[1]).reshape(len(x), -1).any(axis=1))
        else:
            differs = ~torch.isclose(x.to(wide), y.to(wide), rtol=0, atol=0, equal_nan=True)
        if changed := int(differs.count_nonzero()):
            gaps = (x.to(wide) - y.to(wide)).abs().masked_fill_(~differs, 0)
            largest = float(gaps.nan_to_num_(math.inf, math.inf).max())
            # Scaled, so that the squares of float64 neither overflow nor vanish.
            norm = largest * float((gaps / largest).norm()) if 0 < largest < math.inf else largest
            l2, max_abs, n_changed = (
                math.hypot(l2, norm),
                max(max_abs, largest),
                n_changed + changed,
            )
            first = start + int(differs.numpy().argmax()) if first is None else first
        start += len(x)
        advance(x.nbytes)
    index = None if first is None else tuple(map(int, np.unravel_index(first, a.shape)))
    finite_max = max_abs if math.isfinite(max_abs) else None
    if a.packed or b.packed:
        return Distance(exact=True, n_changed=n_changed, first_changed=index)
    return Distance(*_relative(l2, record), True, finite_max, n_changed, index)
