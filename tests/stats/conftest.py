import pytest

from distprobe.stats import Piece, StatsOptions, measure, pieces, plain, result
from tests.stats.oracle import DEVICE, moved


def _by_plain_torch(piece, options):
    piece = piece._replace(tensor=pieces.readable(piece.tensor))
    return result.from_record(plain.reduce(piece, options).cpu().numpy(), options)


@pytest.fixture(params=[measure, _by_plain_torch], ids=["tuned", "plain"], scope="session")
def stats_of(request):
    """Measures with each kernel of the device that DISTPROBE_TEST_DEVICE names."""

    def stats_of(tensor, region=None, scale=None, **options):
        return request.param(Piece(moved(tensor, DEVICE), region, scale), StatsOptions(**options))

    return stats_of
