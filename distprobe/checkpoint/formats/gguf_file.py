"""Reads the header of a GGUF file, as llama.cpp writes it.

The `gguf` library gives the types and decodes their blocks. Its own reader is not used: it maps
the file, and follows a false count in the header until memory runs out.
"""

import math
import struct
from dataclasses import replace

import numpy as np

from distprobe.checkpoint.formats.section import FileSection
from distprobe.checkpoint.formats.stored import (
    MAX_DIMS,
    MAX_TENSORS,
    BlockEncoding,
    ParsedFile,
    Shape,
    StoredTensor,
    as_shape,
    in_one_block,
)
from distprobe.checkpoint.problems import corrupt, parsing, truncated, unsupported

GGUF_MAGIC = b"GGUF"
MAX_HEADER = 1 << 30
# The largest tokenizers have about a million pieces and merges.
MAX_VALUES = 5_000_000
# A header that claims more data than this is corrupt, and the file is not merely truncated.
_MAX_DATA = 1 << 44
_UINT32, _STRING, _ARRAY = 4, 8, 9
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_PLAIN_DTYPES = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}


class _Header:
    """Reads the header's values in order, and checks each length against the file's."""

    def __init__(self, section: FileSection) -> None:
        self._section, self._values_left = section, MAX_VALUES

    def _require(self, size: int) -> None:
        if (end := self._section.tell() + size) > MAX_HEADER:
            raise corrupt(f"the header claims over {MAX_HEADER:,} bytes")
        if end > self._section.size:
            raise truncated(f"it ends at {self._section.size:,} bytes, inside its header")

    def numbers(self, layout: str) -> tuple[int, ...]:
        self._require(size := struct.calcsize(f"<{layout}"))
        return struct.unpack(f"<{layout}", self._section.read(size))

    def name(self) -> str:
        (size,) = self.numbers("Q")
        if size > 1 << 16:
            raise corrupt(f"a name claims {size:,} bytes")
        self._require(size)
        return self._section.read(size).decode()

    def skip(self, kind: int, count: int = 1) -> None:
        """Pass over `count` metadata values of one type."""
        if kind in _VALUE_SIZES:
            self._require(size := _VALUE_SIZES[kind] * count)
            self._section.seek(size, 1)
            return
        if kind not in (_STRING, _ARRAY):
            raise corrupt(f"a metadata value has the unknown type {kind}")
        self._values_left -= count
        if self._values_left < 0:
            raise corrupt(f"its metadata claims over {MAX_VALUES:,} strings and arrays")
        for _ in range(count):
            if kind == _STRING:
                self.skip(0, *self.numbers("Q"))
            else:
                self.skip(*self.numbers("IQ"))


def is_gguf(section: FileSection) -> bool:
    head = section.peek(8)
    # The version is a small number, which tells it from a text that begins with the word.
    return head.startswith(GGUF_MAGIC) and head[4:].count(0) == 3


def dequantize(blocks: np.ndarray, encoding: str) -> np.ndarray:
    """The float32 values of whole blocks, given as bytes."""
    import gguf

    with np.errstate(all="ignore"):
        values = gguf.dequantize(blocks, gguf.GGMLQuantizationType[encoding.upper()])
    return values.astype(np.float32, copy=False)


def _encoding(number: int) -> BlockEncoding:
    import gguf

    if number not in gguf.GGML_QUANT_SIZES:
        raise unsupported(f"it has the unknown GGML type {number}")
    kind = gguf.GGMLQuantizationType(number)
    return BlockEncoding(kind.name.lower(), *gguf.GGML_QUANT_SIZES[kind])


def _tensor(shape: Shape, encoding: BlockEncoding, section: FileSection, at: int) -> StoredTensor:
    if dtype := _PLAIN_DTYPES.get(encoding.name.upper()):
        return in_one_block(dtype, shape, section.source, at)
    try:
        dequantize(np.zeros(encoding.block_bytes, np.uint8), encoding.name)
    except NotImplementedError:
        raise unsupported(f"the gguf library cannot decode its type, {encoding.name}") from None
    return replace(in_one_block("float32", shape, section.source, at), encoding=encoding)


def _read_metadata(header: _Header, count: int) -> int:
    """Pass over the metadata, and return the alignment of the tensors' data."""
    alignment = 32
    for _ in range(count):
        key, (kind,) = header.name(), header.numbers("I")
        if (key, kind) == ("general.alignment", _UINT32):
            (alignment,) = header.numbers("I")
        else:
            header.skip(kind)
    if alignment.bit_count() != 1:
        raise corrupt(f"its alignment of {alignment} is not a power of two")
    return alignment


def _read_entry(header: _Header) -> tuple[int, str, Shape, int]:
    """A tensor's offset, name, shape and type. GGUF lists the innermost dimension first."""
    name, (ndim,) = header.name(), header.numbers("I")
    if ndim > MAX_DIMS:
        raise corrupt(f"{name[:200]} claims {ndim:,} dimensions")
    *sizes, kind, offset = header.numbers(f"{ndim}QIQ")
    return offset, name, as_shape(sizes[::-1]), kind


def read_gguf(section: FileSection) -> ParsedFile:
    if not GGUF_MAGIC.startswith(head := section.peek(4)):
        raise corrupt(f"it starts with {head!r}, and a GGUF file starts with {GGUF_MAGIC!r}")
    header, parsed = _Header(section), ParsedFile()
    with parsing("the GGUF header"):
        _, version, n_tensors, n_keys = header.numbers("IIQQ")
        if version and not version & 0xFFFFFF:
            raise unsupported("it was written for a big-endian machine")
        if not 0 < version < 16:
            raise corrupt(f"it claims version {version:,} of GGUF")
        if version not in (2, 3):
            raise unsupported(f"it has version {version} of GGUF, and only 2 and 3 are read")
        if max(n_tensors, n_keys) > MAX_TENSORS:
            raise corrupt(f"it claims over {MAX_TENSORS:,} tensors or metadata keys")
        alignment = _read_metadata(header, n_keys)
        entries = sorted(_read_entry(header) for _ in range(n_tensors))
        if len({name for _, name, _, _ in entries}) < len(entries):
            raise corrupt("two of its tensors have the same name")
        start = end = section.tell() + -section.tell() % alignment
        for offset, name, shape, kind in entries:
            if offset % alignment or (start + offset < end and 0 not in shape):
                raise corrupt(f"the data of {name[:200]} is misaligned, or overlaps another's")
            with parsed.skipping_unsupported(name):
                encoding = _encoding(kind)
                if (shape or (1,))[-1] % encoding.block_size:
                    raise corrupt(f"the rows of {name[:200]} are not whole {encoding.name} blocks")
                end = max(end, start + offset + encoding.nbytes(math.prod(shape)))
                tensor = _tensor(shape, encoding, section, start + offset)
                parsed.tensors.append(replace(tensor, keys=(name,)))
    if entries and end > section.size:
        fault = corrupt if end > _MAX_DATA else truncated
        raise fault(f"the header describes {end:,} bytes and the file has {section.size:,}")
    return parsed
