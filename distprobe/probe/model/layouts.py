"""Where a rank's tensor lies in the global one, worked out with no communication."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from distprobe.probe import torch_private
from distprobe.stats import Region, Spans


@dataclass(frozen=True)
class Layout:
    """The layout columns of a row, and the region that its hashes are computed for."""

    layout: str = "local"
    # None when this rank holds all of it.
    global_shape: tuple[int, ...] | None = None
    region: Region | None = None
    shard: int | None = None
    n_shards: int | None = None
    n_replicas: int | None = None
    first_rank: int = 0
    dp_rank: int | None = None
    dp_size: int | None = None
    reduce_scale: float | None = None

    def whole(self, n_replicas: int) -> "Layout":
        """The layout of an unsharded tensor that `n_replicas` ranks hold."""
        return changed(self, layout="global", shard=0, n_shards=1, n_replicas=n_replicas)


@lru_cache(maxsize=4096)
def changed(original: Layout, /, **fields: Any) -> Layout:
    """`dataclasses.replace`, which is too slow to call for each row."""
    return replace(original, **fields)


class FlatRange(NamedTuple):
    """The elements of a flattened tensor that fall to one of the ranks that share it out."""

    start: int
    length: int
    rank: int
    n_ranks: int


def is_dtensor(tensor: Any) -> bool:
    if type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return False
    return isinstance(tensor, torch_private.loaded("torch.distributed.tensor", "DTensor"))


def local_values(tensor: Tensor) -> Tensor:
    """This rank's own values, in an ordinary tensor."""
    if type(tensor) is not torch.nn.Parameter and type(tensor) is not Tensor:
        if is_dtensor(tensor):
            tensor = torch_private.local_tensor(tensor)
        tensor = torch_private.awaited(tensor)
        # torchao wraps a weight that is cast to float8 for each use around its real values.
        if type(tensor).__name__ == "WeightWithDynamicFloat8CastTensor":
            tensor = tensor._tensor  # type: ignore[attr-defined]
    if tensor.is_nested:
        return torch.cat([part.flatten() for part in tensor.detach().unbind()])
    return tensor


def _slice(spans: Spans, start: int, length: int) -> Spans:
    """The global spans of `length` local positions from `start`."""
    taken = []
    for begin, size in spans:
        low, high = max(start, 0), min(start + length, size)
        if low < high:
            taken.append((begin + low, high - low))
        start -= size
    return tuple(taken)


def chunk(spans: Spans, count: int, index: int, stride: int = 1) -> Spans:
    """Piece `index` of `count` as `torch.chunk` cuts them, from each of `stride` such parts."""
    if stride > 1:
        return sum((chunk(chunk(spans, stride, part), count, index) for part in range(stride)), ())
    size = math.ceil(sum(length for _, length in spans) / count)
    return _slice(spans, index * size, size)


def _flattened(region: Region) -> Spans:
    """The spans that a region covers in the flattened global tensor, in local order."""
    spans: Spans = ((0, 1),)
    for size, own in zip(region.global_shape, region.spans, strict=True):
        if own == ((0, size),):
            spans = tuple((start * size, length * size) for start, length in spans)
        else:
            rows = (row for start, length in spans for row in range(start, start + length))
            spans = tuple((row * size + start, length) for row in rows for start, length in own)
    return spans


@lru_cache(maxsize=8192)
def flat_layout(layout: Layout, shape: tuple[int, ...], part: FlatRange) -> Layout:
    """The layout of a flat range of a tensor that has this local `shape` and `layout`.

    The ranks that share the tensor out are among those that were its replicas.
    """
    if layout.layout != "global" or (layout.n_replicas or 1) % part.n_ranks:
        return Layout(first_rank=layout.first_rank, dp_rank=layout.dp_rank, dp_size=layout.dp_size)
    global_shape = layout.global_shape or shape
    spans: Spans = ((part.start, part.length),)
    if layout.region is not None:
        spans = _slice(_flattened(layout.region), part.start, part.length) or ((0, 0),)
    return replace(
        layout,
        global_shape=global_shape,
        region=Region((math.prod(global_shape),), (spans,)),
        shard=(layout.shard or 0) * part.n_ranks + part.rank,
        n_shards=(layout.n_shards or 1) * part.n_ranks,
        n_replicas=(layout.n_replicas or 1) // part.n_ranks,
    )


@lru_cache(maxsize=4096)
def _placed(
    base: Layout,
    shape: tuple[int, ...],
    placements: tuple[Any, ...],
    sizes: tuple[int, ...],
    coordinate: tuple[int, ...],
) -> Layout | None:
    spans: list[Spans] = [((0, size),) for size in shape]
    shard, n_shards, n_terms, n_copies, factor = 0, 1, 1, 1, 1.0
    for placement, size, index in zip(placements, sizes, coordinate, strict=True):
        if placement.is_replicate() or size == 1:
            n_copies *= size
        elif placement.is_partial():
            if placement.reduce_op not in ("sum", "avg") or hasattr(placement, "norm_type"):
                return None
            n_terms *= size
            factor /= size if placement.reduce_op == "avg" else 1
        elif hasattr(placement, "dim"):
            stride = torch_private.split_factor(placement)
            spans[placement.dim] = chunk(spans[placement.dim], size, index, stride)
            shard, n_shards = shard * size + index, n_shards * size
        else:
            return None
    region = Region(shape, tuple(spans)) if n_shards > 1 else None
    layout = replace(base.whole(n_copies), global_shape=shape, region=region)
    layout = replace(layout, shard=shard, n_shards=n_shards)
    if n_terms == 1:
        return layout
    # Copies of a term are all summed by the merge, so each counts for its share.
    return replace(
        layout, layout="partial", n_replicas=n_terms * n_copies, reduce_scale=factor / n_copies
    )


def dtensor_layout(tensor: Any, base: Layout, copies: int = 1) -> Layout:
    """The layout of a DTensor that `copies` meshes hold alike, or `base` if it cannot be told."""
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return base
    replicate = torch_private.loaded("torch.distributed.tensor", "Replicate")()
    placements, sizes = (replicate, *tensor.placements), (copies, *mesh.shape)
    layout = _placed(base, tuple(tensor.shape), placements, sizes, (0, *coordinate))
    if layout is None:
        return base
    expected = layout.global_shape
    if layout.region is not None:
        expected = tuple(sum(length for _, length in spans) for spans in layout.region.spans)
    # `from_local` lets a job build pieces that its placements do not describe.
    return layout if torch_private.local_tensor(tensor).shape == expected else base
