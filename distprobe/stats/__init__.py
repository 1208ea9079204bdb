"""One pass over a tensor: its statistics, fingerprint and sketch."""

from distprobe.stats.meter import Meter, Readings, measure, tensor_stats
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece, PieceLike, Region, Spans
from distprobe.stats.result import TensorStats, combine

__all__ = [
    "Meter",
    "Piece",
    "PieceLike",
    "Readings",
    "Region",
    "Spans",
    "StatsOptions",
    "TensorStats",
    "combine",
    "measure",
    "tensor_stats",
]
