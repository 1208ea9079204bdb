"""Puts together the weights of a ZeRO 3 checkpoint, whose state dict holds only empty tensors.

Each rank has an equal range of every flattened parameter. Its ranges of the trained ones lie end
to end in its optimizer's file, in float32, and those of the frozen ones are in its model's file.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from distprobe.checkpoint.formats.stored import (
    ITEM_SIZES,
    Block,
    Shape,
    StoredTensor,
    ZeroIndex,
    row_major,
)
from distprobe.checkpoint.read.pieces import without_rank_number

_FILE = re.compile(r"(.*/|)(?:bf16_)?zero_pp_rank_(\d+)_(mp_rank_\d+)_(?:model|optim)_states\.pt")
_FROZEN = "frozen_param_fragments"

# One rank's tensors, by their keys.
_Rank = dict[tuple[str, ...], StoredTensor]


def _boxes(shape: Shape, start: int, end: int) -> Iterator[tuple[int, Shape, Shape]]:
    """The first element, origin and shape of the boxes that make up a flat range."""
    strides = row_major(shape)
    while start < end:
        origin = tuple(start // stride % size for stride, size in zip(strides, shape, strict=True))
        dim = next(d for d, s in enumerate(strides) if start % s == 0 and start + s <= end)
        rows = min((end - start) // strides[dim], shape[dim] - origin[dim])
        yield start, origin, (*(1,) * dim, rows, *shape[dim + 1 :])
        start += rows * strides[dim]


def _join(shape: Shape, flats: Sequence[StoredTensor], offset: int) -> StoredTensor:
    """The tensor whose ranges begin at `offset` in each rank's flat tensor."""
    numel, width, blocks = math.prod(shape), ITEM_SIZES[flats[0].dtype], []
    size = -(-numel // len(flats))
    for rank, (own,) in enumerate(flat.blocks for flat in flats):
        if not shape:
            blocks.append(Block(own.source, own.offset + offset * width, (), (), ()))
            break
        for first, origin, box in _boxes(shape, rank * size, min(numel, (rank + 1) * size)):
            at = own.offset + (offset + first - rank * size) * width
            blocks.append(Block(own.source, at, box, row_major(shape), origin))
    return replace(flats[0], shape=shape, blocks=tuple(blocks))


def _weights(index: ZeroIndex, ranks: Sequence[_Rank]) -> dict[str, StoredTensor]:
    """The whole weights by name, or none if the ranks' tensors are not as the index says."""
    flat_groups: dict[tuple[str, ...], dict[str, Shape]] = {
        ("optimizer_state_dict", "fp32_flat_groups", str(number)): shapes
        for number, shapes in enumerate(index.trained)
    }
    flat_groups |= {(_FROZEN, name): {name: shape} for name, shape in index.frozen.items()}
    weights = {}
    for keys, shapes in flat_groups.items():
        sizes = [-(-math.prod(shape) // len(ranks)) for shape in shapes.values()]
        flats = [rank[keys] for rank in ranks if keys in rank]
        forms = {(f.dtype, f.shape, f.blocks[0].strides, f.flags) for f in flats}
        if len(flats) < len(ranks) or forms != {(flats[0].dtype, (sum(sizes),), (1,), ())}:
            return {}
        offset = 0
        for (name, shape), size in zip(shapes.items(), sizes, strict=True):
            weights[name] = _join(shape, flats, offset)
            offset += size
    return weights | {name: weights[to] for name, to in index.tied.items() if to in weights}


def join_partitions(
    tensors: list[StoredTensor], indexes: Mapping[str, ZeroIndex]
) -> list[StoredTensor]:
    """`tensors`, with the whole weights in rank 0's state dict wherever all ranks' files are there.

    `indexes` are by file.
    """
    if not indexes:
        return tensors
    places = {t.file: found for t in tensors if (found := _FILE.fullmatch(t.file))}
    models: dict[tuple[str, str], dict[int, _Rank]] = defaultdict(lambda: defaultdict(dict))
    for tensor in tensors:
        if place := places.get(tensor.file):
            models[place[1], place[3]][int(place[2])][tensor.keys] = tensor
    whole = {}
    for file, place in places.items():
        if file in indexes and int(place[2]) == 0:
            ranks = models[place[1], place[3]]
            in_order = [ranks.get(number, {}) for number in range(len(ranks))]
            whole[place[1], place[3]] = _weights(indexes[file], in_order)
    joined = []
    for tensor in tensors:
        place = places.get(tensor.file)
        if not place or not (weights := whole.get((place[1], place[3]))):
            joined.append(tensor)
            continue
        holder, name, first = tensor.keys[0], tensor.keys[-1], int(place[2]) == 0
        is_placeholder = holder == "module" and name in weights and not tensor.nbytes
        if holder == _FROZEN or (is_placeholder and not first):
            continue
        if is_placeholder:
            tensor = replace(weights[name], keys=tensor.keys, file=tensor.file, part=tensor.part)
        # The other ranks' state dicts keep their copies of the buffers.
        is_model = first and holder == "module"
        joined.append(
            replace(tensor, part=without_rank_number(tensor.part)) if is_model else tensor
        )
    return joined
