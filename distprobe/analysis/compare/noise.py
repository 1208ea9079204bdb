"""Recognises tensors that are only rounding noise, such as an attention key bias's gradient."""

import numpy as np

from distprobe.analysis.compare.measure import Rows
from distprobe.analysis.compare.names import Pair

# A bias's gradient sums the same terms as its weight's, and they may cancel to nearly zero while
# their rounding errors do not. So a tensor's terms are assumed to be at least this share of the
# largest tensor in its module, and of the median tensor of its kind.
SIBLING_SHARE, MEDIAN_SHARE = 1 / 4, 1 / 64
# A tensor is judged by its past size only up to this many times its present one. Otherwise a spike
# would hide every difference after it.
MOST_SHRUNK = 16


def _codes(keys: list) -> np.ndarray:
    known: dict = {}
    return np.array([known.setdefault(key, len(known)) for key in keys])


class Noise:
    """Estimates the size of the terms that each tensor was summed from, which sets its error."""

    def __init__(self, pairs: list[Pair]) -> None:
        tensors = [pair.a for pair in pairs]
        self._group = _codes([(t.kind, t.slot) for t in tensors])
        self._module = _codes(
            [(t.kind, t.slot, t.first_rank, t.name.rpartition(".")[0]) for t in tensors]
        )
        self._name = _codes([(t.name, t.first_rank) for t in tensors])
        self._usual_rms = np.zeros(len(pairs))
        self._cancels = np.zeros(len(pairs), bool)

    def medians(self, rows: Rows, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        """For each row, the lower median of `values` over the rows of its kind and slot."""
        groups = self._group[rows.id]
        sizes = np.bincount(groups[among], minlength=groups.max() + 1)
        ordered = np.append(values[among][np.lexsort((values[among], groups[among]))], 0.0)
        return ordered[np.where(sizes > 0, np.cumsum(sizes) - sizes + (sizes - 1) // 2, -1)][groups]

    def _floor(self, rows: Rows, counted: np.ndarray) -> np.ndarray:
        related = counted & ~(rows.is_input | rows.is_logged | rows.whole_numbers) & (rows.rms > 0)
        modules, largest = self._module[rows.id], np.zeros(len(self._module))
        np.maximum.at(largest, modules[related], rows.rms[related])
        is_vector = (rows.n_dims < 2) & (rows.is_gradient | rows.is_result | rows.is_weight)
        sibling = np.where(is_vector, SIBLING_SHARE * largest[modules], 0)
        median = MEDIAN_SHARE * self.medians(rows, rows.rms, related)
        return np.where(related, np.maximum(sibling, median), 0)

    def weigh(self, rows: Rows, counted: np.ndarray, rounding: float) -> np.ndarray:
        """Each row's rms as a share of the size of its terms, which is small if they cancel."""
        floor, usual = self._floor(rows, counted), self._usual_rms[rows.id]
        seen = counted & rows.is_gradient & (rows.rms > 0)
        self._cancels[self._name[rows.id[seen]]] = (rows.rms < rounding * floor)[seen]
        self._usual_rms[rows.id] = np.where(counted, usual + (rows.rms - usual) / 8, usual)
        # A tensor that happens to be small now still has an error of the usual size.
        scale = np.maximum.reduce([rows.rms, floor, np.minimum(usual, MOST_SHRUNK * rows.rms)])
        return np.divide(rows.rms, scale, out=np.ones_like(scale), where=scale > 0)

    def cancels(self, rows: Rows) -> np.ndarray:
        """The rows of parameters whose last gradient was no larger than its own rounding."""
        of_parameter = rows.is_gradient | rows.is_result | rows.is_weight
        return of_parameter & self._cancels[self._name[rows.id]]
