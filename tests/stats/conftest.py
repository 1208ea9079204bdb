import pytest

from distprobe.stats import Piece, StatsOptions, measure, pieces, result, torch_kernel
from tests.stats.oracle import DEVICE, moved


def _by_torch_kernel(piece, options):
    piece = piece._replace(tensor=pieces.readable(piece.tensor))
    return result.from_accumulator(torch_kernel.reduce(piece, options).cpu().numpy(), options)


@pytest.fixture(params=[measure, _by_torch_kernel], ids=["tuned", "torch"], scope="session")
def stats_of(request):
    """Measures with each kernel of the device that DISTPROBE_TEST_DEVICE names."""

    def stats_of(tensor, region=None, scale=None, **options):
        return request.param(Piece(moved(tensor, DEVICE), region, scale), StatsOptions(**options))

    return stats_of
