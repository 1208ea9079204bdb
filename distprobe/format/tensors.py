"""How whole tensors are stored: safetensors files whose metadata places each piece."""

from dataclasses import dataclass
from pathlib import Path

from distprobe.format.folder import RunFolder

# In each file's metadata: JSON with `format_version`, `run_id`, and `tensors`, which has a
# `SavedTensor` for each key.
METADATA_KEY = "distprobe"


@dataclass(frozen=True)
class SavedTensor:
    """One rank's piece of a tensor. The fields up to `reduce_scale` are copied from its row."""

    attempt: int
    step: int
    rank: int
    kind: str
    name: str
    slot: str
    call: int
    dtype: str
    shape: list[int]
    global_shape: list[int]
    layout: str
    shard: int | None
    n_shards: int | None
    n_replicas: int | None
    first_rank: int
    reduce_scale: float | None
    # For each dimension, the (start, length) ranges of indices that the piece holds, or None if it
    # is the whole tensor. If there is one dimension here and several in `global_shape`, the ranges
    # are of the flattened tensor.
    spans: list[list[list[int]]] | None
    # True if only `value > 0` is stored, as one bit for each element, highest bit first.
    directions: bool


def step_folder(folder: RunFolder, attempt: int, step: int) -> Path:
    """Where the ranks' files of one step are."""
    return folder.tensors / f"attempt-{attempt:04d}" / f"step-{step:06d}"
