"""The records that every reader returns: each tensor's dtype, shape and place in its file."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from distprobe.checkpoint.formats.section import Source
from distprobe.checkpoint.problems import Problem, Unsupported, corrupt, unsupported

MAX_DIMS = 32
MAX_TENSORS = 1_000_000

Shape = tuple[int, ...]

_BY_SIZE = {
    1: "bool uint8 int8 qint8 quint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz "
    "float8_e8m0fnu float4_e2m1fn_x2 bits8",
    2: "float16 bfloat16 int16 uint16 bits16",
    4: "float32 int32 uint32 qint32 complex32",
    8: "float64 int64 uint64 complex64",
    16: "complex128",
}
ITEM_SIZES = {dtype: size for size, dtypes in _BY_SIZE.items() for dtype in dtypes.split()}


@dataclass(frozen=True)
class Block:
    """A rectangular slice of a tensor, from index `origin`, at byte `offset` of `source`."""

    source: Source = field(repr=False)
    offset: int
    shape: Shape
    strides: Shape
    origin: Shape


@dataclass(frozen=True)
class PiecePosition:
    """Where one rank's piece lies in the whole tensor, whose shape the file may not give."""

    # For each dimension, a key that sorts the pieces along it. None if they do not simply abut.
    position: tuple[Shape, ...] | None
    whole: Shape | None


@dataclass(frozen=True)
class BlockEncoding:
    """A GGUF quantisation type, which packs each `block_size` values into `block_bytes`."""

    name: str
    block_size: int
    block_bytes: int

    def nbytes(self, numel: int) -> int:
        return numel // self.block_size * self.block_bytes


@dataclass(frozen=True)
class StoredTensor:
    """A tensor on disk. `keys` is its path through nested dicts, such as ("model", "fc.bias")."""

    keys: tuple[str, ...]
    dtype: str
    shape: Shape
    blocks: tuple[Block, ...]
    # What to undo as it is read: "big_endian", or the "conj" or "neg" of a torch view, which is
    # saved as the bytes of its base and a flag.
    flags: tuple[str, ...] = ()
    place: PiecePosition | None = None
    file: str = ""
    # The file, set of shards or DCP folder within which the tensor's name is unique.
    part: str = ""
    # How its values are quantised on disk. `dtype` is then that of the decoded values.
    encoding: BlockEncoding | None = None
    from_numpy: bool = False
    # Its bytes are 4-bit codes, although its dtype is a float type.
    packed: bool = False

    @property
    def name(self) -> str:
        return ".".join(self.keys)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_SIZES[self.dtype]

    def transposed(self) -> "StoredTensor":
        """The same bytes, read with the dimensions in reverse order."""
        blocks = tuple(
            Block(b.source, b.offset, b.shape[::-1], b.strides[::-1], b.origin[::-1])
            for b in self.blocks
        )
        return replace(self, shape=self.shape[::-1], blocks=blocks)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for tied tensors, which are the same bytes under two names."""
        return self.dtype, self.shape, self.blocks, self.flags, self.encoding, self.packed


@dataclass(frozen=True)
class Checksum:
    """The CRC-32 that a zip archive records for a range of its file."""

    source: Path
    offset: int
    length: int
    crc: int


@dataclass(frozen=True)
class ZeroIndex:
    """What a model's file of DeepSpeed's says of the parameters that lie flattened elsewhere."""

    # For each of the optimizer's flat tensors, the shapes of its parameters in their order.
    trained: list[dict[str, Shape]]
    frozen: dict[str, Shape]
    # For each further name of a parameter, its first.
    tied: dict[str, str]


@dataclass
class ParsedFile:
    """What a reader found in one file."""

    tensors: list[StoredTensor] = field(default_factory=list)
    checksums: list[Checksum] = field(default_factory=list)
    # The pickled classes and functions that were not interpreted.
    placeholders: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    # The tensors or archive members that could not be read, each with the reason.
    unread: list[tuple[str, str]] = field(default_factory=list)
    # The format, if the content showed a more exact one than the reader's.
    format: str | None = None
    zero_index: ZeroIndex | None = None

    @contextmanager
    def skipping_unsupported(self, name: str) -> Iterator[None]:
        """Note `name` as unread if the block meets an unsupported form, and go on after it."""
        try:
            yield
        except Unsupported as error:
            self.unread.append((name[:200], error.reason))


def whole_number(value: Any) -> int:
    """Validate a size or an offset that was read from a file."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise corrupt("a size or offset is not a whole number from 0 to 2^63")
    return value


def as_shape(values: Any) -> Shape:
    """Validate a shape, strides or an index that was read from a file."""
    if not isinstance(values, list | tuple) or len(values) > MAX_DIMS:
        raise corrupt(f"a shape is not a list of at most {MAX_DIMS} sizes")
    return tuple(map(whole_number, values))


def item_size(dtype: str) -> int:
    if dtype not in ITEM_SIZES:
        raise unsupported(f"it holds the unknown dtype {dtype[:40]!r}")
    return ITEM_SIZES[dtype]


def row_major(shape: Shape) -> Shape:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def span(shape: Shape, strides: Shape) -> int:
    """The number of storage elements from a strided view's first element to its last."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def in_one_block(
    dtype: str, shape: Shape, source: Source, offset: int, strides: Shape | None = None
) -> StoredTensor:
    """A tensor, still without a name, whose elements all come from one range of bytes."""
    if math.prod(size or 1 for size in shape) >= 2**59:
        raise corrupt(f"a tensor claims the absurd shape {list(shape)}")
    strides = row_major(shape) if strides is None else strides
    return StoredTensor(
        (), dtype, shape, (Block(source, offset, shape, strides, (0,) * len(shape)),)
    )
