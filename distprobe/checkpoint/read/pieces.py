"""Joins the pieces of a tensor that ranks saved into files of their own."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from distprobe.checkpoint.formats.stored import Shape, StoredTensor


def without_rank_number(file: str) -> str:
    """`rank*.pt` for `rank0.pt` and `rank1.pt`. Digits in the folder's name are kept."""
    folder, slash, name = file.rpartition("/")
    return folder + slash + re.sub(r"\d+", "*", name)


def _join(grid: dict[tuple[Shape, ...], StoredTensor]) -> StoredTensor | None:
    """The whole tensor, if the pieces at these positions tile it."""
    first = grid[min(grid)]
    starts: list[dict[Shape, int]] = []
    shape = []
    for dim in range(len(first.shape)):
        sizes = sorted({(position[dim], piece.shape[dim]) for position, piece in grid.items()})
        starts.append({})
        end = 0
        for key, size in sizes:
            # Without the whole shape, positions are the offsets themselves.
            if key in starts[dim] or (first.place and not first.place.whole and key != (end,)):
                return None
            starts[dim][key] = end
            end += size
        shape.append(end)
    whole = first.place and first.place.whole
    if len(grid) != math.prod(map(len, starts)) or whole not in (None, tuple(shape)):
        return None
    blocks = tuple(
        replace(piece.blocks[0], origin=tuple(starts[dim][key] for dim, key in enumerate(position)))
        for position, piece in sorted(grid.items())
    )
    return replace(first, shape=tuple(shape), blocks=blocks, place=None)


def _join_all(pieces: list[StoredTensor]) -> list[StoredTensor]:
    """One whole tensor for each replica, or else the pieces as they are."""
    at = defaultdict(list)
    for piece in [piece for piece in pieces if piece.nbytes] or pieces:
        if piece.place is None or piece.place.position is None:
            return pieces
        at[piece.place.position].append(piece)
    if len({len(replicas) for replicas in at.values()}) > 1:
        return pieces
    joined = [_join(dict(zip(at, row, strict=True))) for row in zip(*at.values(), strict=True)]
    wholes = [whole for whole in joined if whole]
    if len(wholes) < len(joined):
        return pieces
    return [replace(whole, part=without_rank_number(whole.part)) for whole in wholes[:1]] + wholes[
        1:
    ]


def join_pieces(tensors: list[StoredTensor]) -> list[StoredTensor]:
    """`tensors`, with every complete set of pieces as one tensor. Other pieces keep their place."""
    groups = defaultdict(list)
    for tensor in tensors:
        if tensor.place:
            kind = tensor.keys, tensor.dtype, len(tensor.shape), tensor.place.whole
            groups[without_rank_number(tensor.file), kind].append(tensor)
    joined = [tensor for pieces in groups.values() for tensor in _join_all(pieces)]
    return [tensor for tensor in tensors if not tensor.place] + joined
