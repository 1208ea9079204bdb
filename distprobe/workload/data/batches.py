"""The data loader: chooses windows of a token file, and builds inputs and targets from them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from distprobe.format.errors import ConfigError


@dataclass(frozen=True)
class LoaderState:
    """All of a loader's state. It is the same on every rank, and at every world size."""

    seed: int
    window: int
    # Windows read so far, over all passes.
    position: int = 0


def count_windows(n_tokens: int, window: int) -> int:
    """How many windows one pass reads. Each needs the token after it as its last target."""
    if n_tokens <= window:
        raise ConfigError(
            f"the data has {n_tokens} tokens, and one window needs {window + 1}; "
            "give more text, or a smaller data.window"
        )
    return (n_tokens - 1) // window


@lru_cache(maxsize=2)
def _shuffled(seed: int, epoch: int, count: int) -> np.ndarray:
    # NumPy keeps RandomState's stream the same in every release, and not Generator's.
    return np.random.RandomState([seed, epoch]).permutation(count)


def next_starts(
    cursor: LoaderState, n_tokens: int, batch_size: int
) -> tuple[np.ndarray, LoaderState]:
    """Where the next global batch's windows start, and the cursor after it."""
    count, end = count_windows(n_tokens, cursor.window), cursor.position + batch_size
    places = (divmod(position, count) for position in range(cursor.position, end))
    windows = np.array([_shuffled(cursor.seed, epoch, count)[at] for epoch, at in places])
    return windows * cursor.window, LoaderState(cursor.seed, cursor.window, end)


def gather(
    tokens: np.ndarray, starts: np.ndarray, window: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and targets, by one gather from a strided view."""
    rows = torch.from_numpy(sliding_window_view(tokens, window + 1)[starts].astype(np.int64))
    return rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def spaced_starts(n_tokens: int, window: int, count: int) -> np.ndarray:
    """Up to `count` distinct starts, evenly spaced from the first possible one to the last."""
    last = n_tokens - window - 1
    count = min(count, last + 1)
    return np.array([index * last // max(count - 1, 1) for index in range(count)])


def sliding_windows(n_tokens: int, window: int, stride: int) -> tuple[np.ndarray, np.ndarray]:
    """Starts, and how many of each window's last targets to score, so that each is scored once."""
    ends = np.append(np.arange(window, n_tokens - 1, stride), n_tokens - 1)
    return ends - window, np.diff(ends, prepend=0)
