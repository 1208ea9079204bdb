"""However a tensor is cut, its pieces combine to the whole."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from distprobe import InputError
from distprobe.stats import Piece, Region, StatsOptions, combine, measure, tensor_stats
from tests.stats.oracle import assert_same, assert_true, hard_values, normal, random_bits, shard

quick = settings(max_examples=40, derandomize=True, deadline=None, database=None)


@st.composite
def holders(draw, size):
    """One dimension's runs, some empty, dealt in any order to up to three holders."""
    cuts = sorted([0, size, *draw(st.lists(st.integers(0, size), max_size=4))])
    runs = draw(st.permutations([(a, b - a) for a, b in itertools.pairwise(cuts)]))
    count = draw(st.integers(1, 3))
    return [tuple(runs[holder::count]) for holder in range(count)]


@quick
@given(
    data=st.data(),
    shape=st.lists(st.integers(1, 23), min_size=1, max_size=3),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16, torch.int64]),
    arbitrary=st.booleans(),
)
def test_shards_cut_along_any_dimensions_combine_to_the_whole(
    stats_of, data, shape, dtype, arbitrary
):
    whole = (normal(*shape) * 50).to(dtype)
    if arbitrary and dtype is torch.float16:  # the sketches of the others would overflow
        whole = random_bits(dtype, whole.numel()).view(shape)
    parts = []
    for spans in itertools.product(*(data.draw(holders(size)) for size in shape)):
        local, indices = shard(whole, spans)
        parts.append(stats_of(local, Region(tuple(shape), spans), bounds=(-1, 0)))
        assert_true(parts[-1], local, indices)
    assert_same(combine(parts), stats_of(whole, bounds=(-1, 0)))


@pytest.mark.parametrize("name", hard_values())
def test_flat_pieces_of_hard_values_combine_to_the_whole(name):
    whole = hard_values()[name]
    cuts = [0, 1, 1, len(whole) // 3 + 1, len(whole)]
    parts = [
        measure(Piece(whole[a:b], Region((len(whole),), (((a, b - a),),))), StatsOptions(sketch=0))
        for a, b in itertools.pairwise(cuts)
    ]
    assert_true(combine(parts), whole)


def test_a_strided_shard_is_hashed_at_its_places(stats_of):
    whole, spans = normal(48, 130), (tuple((start, 3) for start in range(3, 48, 12)), ((2, 100),))
    local, indices = shard(whole, spans)
    for tensor in (local, local.T.contiguous().T, local.to_sparse(), local.to_sparse(1)):
        assert_true(stats_of(tensor, Region((48, 130), spans)), local, indices)


def test_a_flat_region_places_a_tensor_of_any_shape(stats_of):
    local = normal(7, 9).T
    stats = stats_of(local, Region((500,), (((101, 63),),)))
    assert_true(stats, local, torch.arange(101, 164))


def test_complex_shards_combine_to_the_whole(stats_of):
    whole = torch.view_as_complex(normal(5, 21, 2))
    regions = [Region((5, 21), (((0, 5),), (span,))) for span in ((0, 8), (8, 13))]
    parts = [stats_of(*pair) for pair in zip(whole.split([8, 13], 1), regions, strict=True)]
    assert_same(combine(parts), stats_of(whole))


@pytest.mark.parametrize("first", [2**31 - 20, 2**32 - 20, 2**36 - 20, 2**50 + 3])
def test_indices_past_32_bits_are_not_cut_short(stats_of, first):
    local = normal(3, 40)
    stats = stats_of(local, Region((8, 2**51), (((2, 3),), ((first, 40),))))
    assert_true(stats, local, torch.arange(2, 5)[:, None] * 2**51 + first + torch.arange(40))


@pytest.mark.parametrize("spans", [(((0, 4),), ((0, 4),)), (((7, 4),), ((0, 5),)), (((0, 4),),)])
def test_a_region_that_the_tensor_does_not_fit_is_refused(stats_of, spans):
    with pytest.raises(InputError, match=r"shape \[4, 5\] does not fit"):
        stats_of(normal(4, 5), Region((8, 5), spans))


def test_pieces_measured_with_different_options_are_not_combined():
    with pytest.raises(InputError, match="same options"):
        combine([tensor_stats(normal(4)), tensor_stats(normal(4), sketch=32)])
