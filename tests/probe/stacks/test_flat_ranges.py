"""A flat range of a tensor-parallel shard is placed where its elements really lie."""

import itertools

import pytest
import torch

from distprobe.probe.model.layouts import FlatRange, Layout, chunk, flat_layout
from distprobe.stats import Region

SHAPE = (4, 8, 4)


@pytest.mark.parametrize(("dim", "stride"), list(itertools.product(range(3), (1, 2))))
def test_every_range_of_a_shard_names_its_own_elements(dim, stride):
    indices = torch.arange(128).view(SHAPE)
    spans = [((0, size),) for size in SHAPE]
    spans[dim] = chunk(spans[dim], 2, 1, stride)
    shard = torch.cat([part.chunk(2, dim)[1] for part in indices.chunk(stride, dim)], dim)
    layout = Layout("global", SHAPE, Region(SHAPE, tuple(spans)), 1, 2, n_replicas=6)
    for start, end in itertools.combinations_with_replacement(range(0, 65, 3), 2):
        flat = flat_layout(layout, tuple(shard.shape), FlatRange(start, end - start, 2, 3))
        named = [n for first, length in flat.region.spans[0] for n in range(first, first + length)]
        assert named == shard.flatten()[start:end].tolist()
        assert (flat.shard, flat.n_shards, flat.n_replicas) == (5, 6, 2)


def test_a_range_of_a_tensor_with_no_known_place_stays_local():
    assert flat_layout(Layout(first_rank=2), SHAPE, FlatRange(0, 5, 0, 2)) == Layout(first_rank=2)
