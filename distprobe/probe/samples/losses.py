"""Computes each sample's share of a loss function, on the device and with no wait for it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distprobe.probe.step.criteria import Criterion

# A larger batch gets no row, and neither does a regression on more elements, which it would copy.
MAX_SAMPLES, MAX_ELEMENTS = 4096, 2**24


def _of_classes(criterion: Criterion, n_samples: int) -> list[Tensor]:
    scores, target = criterion.prediction, criterion.target
    ignored = criterion.options["ignore_index"]
    each = F.nll_loss(scores, target, ignore_index=ignored, reduction="none")
    counted = target != ignored
    parts = (each, counted, target * counted)
    return [part.reshape(n_samples, -1).sum(1, dtype=torch.float64) for part in parts]


def _of_values(criterion: Criterion, n_samples: int) -> list[Tensor]:
    options = {key: value for key, value in criterion.options.items() if key != "reduction"}
    given = (criterion.prediction.float(), criterion.target.float())
    each = getattr(F, criterion.function)(*given, reduction="none", **options)
    total, targets = (
        x.reshape(n_samples, -1).sum(1, dtype=torch.float64) for x in (each, given[1])
    )
    return [total, torch.full_like(total, each.numel() // n_samples), targets]


def per_sample(criterion: Criterion) -> Tensor | None:
    """Three rows: each sample's summed loss, its number of labels, and the sum of those labels."""
    n_samples, n_elements = criterion.n_samples, criterion.target.numel()
    if not (0 < n_samples <= MAX_SAMPLES and 0 < n_elements <= MAX_ELEMENTS):
        return None
    compute = _of_classes if criterion.function == "nll_loss" else _of_values
    # Autocast refuses binary_cross_entropy.
    with torch.autocast(criterion.target.device.type, enabled=False):
        return torch.stack(compute(criterion, n_samples))
