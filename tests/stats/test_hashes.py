"""The fingerprint and the sketch do their jobs, and never change."""

import itertools
import math
from pathlib import Path

import numpy as np
import pytest
import torch

from distprobe.stats import Piece, Region, StatsOptions, measure, tensor_stats
from tests.stats.oracle import normal, words

VALUES = [1.0, -2.5, 0.0, -0.0, 0.15625, math.inf]
GOLDEN = [
    (torch.tensor(VALUES), 0, "9083e073dbb3effa", [-2.5, 0.0, 0.0, -1.15625]),
    (torch.tensor(VALUES).bfloat16(), 0, "9083e073dbb3effa", [-2.5, 0.0, 0.0, -1.15625]),
    (torch.tensor(VALUES), 2**40 + 13, "45796d871d07dcae", [-1.0, -2.5, -0.15625, 0.0]),
    (torch.tensor(VALUES).double(), 0, "df0a2e5ec78498dd", [-2.5, 0.0, 0.0, -1.15625]),
    (torch.arange(-20, 20), 0, "47fe819581df88e3", [-18.0, 38.0, 32.0, 76.0]),
    (torch.tensor([True, False, True]), 0, "764932b783174549", [0.0, -1.0, 0.0, -1.0]),
    (torch.zeros(3), 0, "daa66d2c7ddf743f", [0.0, 0.0, 0.0, 0.0]),
]


@pytest.mark.parametrize(("tensor", "first", "fingerprint", "sketch"), GOLDEN)
def test_the_hashes_are_those_of_format_version_1(stats_of, tensor, first, fingerprint, sketch):
    stats = stats_of(tensor, Region((2**41,), (((first, len(tensor)),),)), sketch=4)
    assert (stats.fingerprint, stats.sketch) == (fingerprint, sketch)


def fingerprint(tensor):
    return tensor_stats(tensor, histogram=False, sketch=0).fingerprint


def assert_all_differ(tensors):
    found = [fingerprint(tensor) for tensor in tensors]
    assert len(set(found)) == len(found) > 1


@pytest.mark.parametrize(
    "dtype",
    [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.float64],
    ids=str,
)
def test_one_flipped_bit_changes_the_fingerprint(dtype):
    tensor = torch.tensor([*VALUES, math.nan] * 5).to(dtype)

    def flipped(byte, bit):
        raw = tensor.view(torch.uint8).clone()
        raw[byte] ^= 1 << bit
        return raw.view(dtype)

    places = itertools.product(range(tensor.nbytes), range(8))
    assert_all_differ([tensor, *itertools.starmap(flipped, places)])


PAIRS = [
    *itertools.combinations(range(40), 2),
    *((i, i + 2**p) for i in (0, 45) for p in range(6, 15)),
]


@pytest.mark.parametrize("tensor", [normal(17000), torch.ones(17000), torch.ones(17000).double()])
def test_two_flipped_signs_change_the_fingerprint(tensor):
    assert_all_differ(
        [tensor, *(tensor.index_put((torch.tensor(pair),), -tensor[[*pair]]) for pair in PAIRS)]
    )


@pytest.mark.parametrize("tensor", [normal(17000), torch.arange(17000.0), torch.arange(17000)])
def test_two_swapped_elements_change_the_fingerprint(tensor):
    swaps = (tensor.index_put((torch.tensor([i, j]),), tensor[[j, i]]) for i, j in PAIRS)
    assert_all_differ([tensor, *swaps])


def test_moving_a_piece_by_any_power_of_two_changes_the_fingerprint(stats_of):
    regions = [Region((2**62,), (((2**power, 1),),)) for power in range(62)]
    assert len({stats_of(torch.ones(1), region).fingerprint for region in regions}) == 62


def test_all_short_masks_have_different_fingerprints():
    assert_all_differ((torch.arange(2**12)[:, None] >> torch.arange(12) & 1).bool())


def test_zeros_count_by_their_number_and_sign():
    assert_all_differ([torch.zeros(0), torch.zeros(1), -torch.zeros(1), torch.zeros(2)])


def test_widening_keeps_the_fingerprint():
    for dtype in (torch.bfloat16, torch.float16, torch.float8_e4m3fn):
        assert fingerprint(normal(99).to(dtype)) == fingerprint(normal(99).to(dtype).float())
    assert fingerprint(torch.arange(-9, 9).int()) == fingerprint(torch.arange(-9, 9))


def _hot(rows, columns, where):
    tensor = torch.zeros(rows, columns)
    tensor[where] = 1 + normal(*tensor[where].shape) / 10
    return tensor


STRUCTURED = {
    "random": normal(64, 64),
    "rank one": normal(64, 1) * normal(1, 128, seed=1),
    "constant": torch.ones(64, 64),
    "alternating": torch.tensor([1.0, -1.0]).repeat(32, 32),
    "one hot row": _hot(16, 256, 3),
    "one hot column of 64": _hot(64, 64, (..., 5)),
    "one hot column of 1024": _hot(32, 1024, (..., 0)),
    "diagonal": torch.eye(64),
    "heavy tails": normal(64, 64) ** 3,
}


@pytest.mark.parametrize("name", STRUCTURED)
def test_a_sketch_of_64_gives_a_distance_to_about_a_tenth(name):
    """Each place in a larger tensor is a fresh draw of the hashes."""
    difference, size = STRUCTURED[name], STRUCTURED[name].numel()
    regions = [Region((300 * size,), (((place * size, size),),)) for place in range(300)]
    sketches = [measure(Piece(difference, region), StatsOptions()).sketch for region in regions]
    errors = np.linalg.norm(sketches, axis=1) / difference.norm().item() - 1
    assert abs(errors.mean()) < 0.02
    assert errors.std() < 0.105  # in theory, sqrt(1 / 128)
    assert abs(errors).max() < 0.4


def test_the_sketch_of_a_sum_is_the_sum_of_the_sketches(stats_of):
    terms = [normal(3000, seed=seed) for seed in range(4)]
    total = np.sum([stats_of(term).sketch for term in terms], axis=0)
    assert stats_of(sum(terms)).sketch == pytest.approx(total, abs=1e-4)


def test_the_code_in_the_manual_gives_the_same_hashes(stats_of):
    page = (Path(__file__).parents[2] / "docs" / "hashes.md").read_text()
    manual = {}
    exec(page.split("```python")[1].split("```")[0], manual)
    for tensor, wide in ((normal(99), False), (normal(99).double(), True)):
        stats = stats_of(tensor, Region((2**41,), (((2**40 + 5, 99),),)))
        indices = range(2**40 + 5, 2**40 + 104)
        assert stats.fingerprint == manual["fingerprint"](words(tensor), indices, wide)
        assert stats.sketch == pytest.approx(manual["sketch"](tensor.tolist(), indices))
    assert all(f"`{row[2]}`" in page for row in GOLDEN)
