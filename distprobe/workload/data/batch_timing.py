"""Times four ways to build the same batches."""

import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from distprobe.workload.config import Schedule
from distprobe.workload.data.batches import LoaderState, gather, next_starts

_WARM_UP, _TIMED = 10, 200
Batch = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class _Windows(Dataset):
    tokens: np.ndarray
    window: int

    def __getitem__(self, start: int) -> Batch:
        row = torch.from_numpy(self.tokens[start : start + self.window + 1].astype(np.int64))
        return row[:-1], row[1:]


def _sliced(windows: _Windows, plan: list[list[int]]) -> Iterator[Batch]:
    for starts in plan:
        inputs, targets = zip(*(windows[start] for start in starts), strict=True)
        yield torch.stack(inputs), torch.stack(targets)


def batch_builders(
    tokens: np.ndarray, window: int, plan: list[np.ndarray]
) -> dict[str, Iterable[Batch]]:
    """The batches that start at `plan`, built each way."""
    windows, lists = _Windows(tokens, window), [starts.tolist() for starts in plan]
    return {
        "slices": _sliced(windows, lists),
        "gather": (gather(tokens, starts, window) for starts in plan),
        "loader_0_workers": DataLoader(windows, batch_sampler=lists),
        # Forked workers share the mapped file; spawned ones would each be sent a copy of it.
        "loader_2_workers": DataLoader(
            windows, batch_sampler=lists, num_workers=2, multiprocessing_context="fork"
        ),
    }


def time_batches(tokens: np.ndarray, window: int, schedule: Schedule) -> dict[str, float]:
    """Microseconds per batch for each way, once it has started."""
    count = _WARM_UP + _TIMED
    starts, _ = next_starts(
        LoaderState(schedule.seed, window), len(tokens), count * schedule.batch_size
    )
    times = {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        for name, way in batch_builders(tokens, window, np.split(starts, count)).items():
            clock = [time.perf_counter() for _ in way]
            times[name] = (clock[-1] - clock[_WARM_UP - 1]) / _TIMED * 1e6
    return times
