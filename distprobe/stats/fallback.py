"""Plain torch in place of a kernel that cannot run: why that is, and how much it has read."""

import warnings

from torch import Tensor

from distprobe.format.errors import DistprobeWarning
from distprobe.stats import pieces, torch_kernel
from distprobe.stats.options import StatsOptions
from distprobe.stats.pieces import Piece

# The warning of each kernel that has been given up in this process.
reasons: list[str] = []
# The chunks that plain torch has read since the first of them. Each takes a millisecond or more.
chunks = 0


def give_up(what: str, error: Exception, remedy: str) -> None:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    reasons.append(
        f"distprobe's {what} ({cause}), so statistics come from plain torch, which gives the same "
        f"rows far more slowly; {remedy}"
    )
    warnings.warn(reasons[-1], DistprobeWarning, stacklevel=3)


def reduce(piece: Piece, options: StatsOptions) -> Tensor:
    """The piece's accumulator, as the one row of a tensor on its device."""
    global chunks
    tensor = pieces.readable(piece.tensor)
    if reasons and not tensor.is_sparse:
        chunks += -(-tensor.numel() // torch_kernel.chunk_size(tensor))
    return torch_kernel.reduce(piece._replace(tensor=tensor), options)[None]
