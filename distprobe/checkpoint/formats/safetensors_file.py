"""Reads a safetensors header, and tells a truncated file from a corrupt one."""

import json
from dataclasses import replace
from typing import Any

from distprobe.checkpoint.formats.section import FileSection
from distprobe.checkpoint.formats.stored import (
    ParsedFile,
    PiecePosition,
    StoredTensor,
    as_shape,
    in_one_block,
    item_size,
    whole_number,
)
from distprobe.checkpoint.problems import corrupt, parsing, truncated

# The safetensors library has the same limit.
MAX_HEADER = 100_000_000
# A header that claims more data than this is corrupt, and the file is not merely truncated.
_MAX_DATA = 1 << 44
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def is_safetensors(section: FileSection) -> bool:
    head = section.peek(10)
    return head[4:8] == bytes(4) and head[8:] in (b'{"', b"{}")


def _tensor(name: str, entry: Any, data: FileSection) -> StoredTensor:
    if entry["dtype"] not in _DTYPES and not entry["dtype"].startswith("F6_"):
        raise corrupt(f"{name[:200]} has the unknown dtype {entry['dtype'][:40]!r}")
    dtype, shape = _DTYPES.get(entry["dtype"], entry["dtype"]), as_shape(entry["shape"])
    item_size(dtype)
    if entry["dtype"] == "F4":
        shape = (*shape[:-1], shape[-1] // 2)
    start, end = map(whole_number, entry["data_offsets"])
    tensor = replace(in_one_block(dtype, shape, data.source, data.start + start), keys=(name,))
    if tensor.nbytes != end - start or end > _MAX_DATA:
        raise corrupt(
            f"the header claims bytes {start:,} to {end:,} for {name[:200]}, "
            f"a {dtype} tensor of shape {list(shape)}"
        )
    return tensor


def _placed(tensor: StoredTensor, sharding: Any) -> StoredTensor:
    """Add the shard's offsets, which DCP's Hugging Face writer records in each rank's file."""
    offsets = as_shape(sharding[tensor.name]["saved_offsets"])
    if len(offsets) != len(tensor.shape):
        raise corrupt(f"the saved offsets of {tensor.name[:200]} do not fit its shape")
    return replace(tensor, place=PiecePosition(tuple((offset,) for offset in offsets), None))


def read_safetensors(section: FileSection) -> ParsedFile:
    if section.size < 8:
        raise truncated(f"it has {section.size} bytes, too few for a safetensors header")
    length = int.from_bytes(section.read(8), "little")
    if length > MAX_HEADER:
        raise corrupt(f"the header claims {length:,} bytes, over the limit of {MAX_HEADER:,}")
    if 8 + length > section.size:
        raise truncated(f"the header needs {8 + length:,} bytes and the file has {section.size:,}")
    data = section.within(8 + length, section.size - 8 - length)
    with parsing("the safetensors header"):
        header = json.loads(section.read(length).decode())
        metadata = header.pop("__metadata__", None) or {}
        tensors = [_tensor(name, entry, data) for name, entry in header.items()]
        if sharding := json.loads(metadata.get("DCP_SHARDING_INFO", "{}")):
            tensors = [_placed(tensor, sharding) for tensor in tensors]
    tensors.sort(key=lambda tensor: (tensor.blocks[0].offset, tensor.nbytes))
    end = data.start
    for tensor in tensors:
        if tensor.blocks[0].offset != end:
            raise corrupt(f"the data of {tensor.name[:200]} overlaps another's or leaves a gap")
        end += tensor.nbytes
    if (size := end - section.start) != section.size:
        fault = truncated if size > section.size else corrupt
        raise fault(f"the header describes {size:,} bytes and the file has {section.size:,}")
    return ParsedFile(tensors)
