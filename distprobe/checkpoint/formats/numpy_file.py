"""Reads NumPy arrays: `.npy` files, and arrays inside a pickle."""

import math
import re
import tokenize
import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from distprobe.checkpoint.formats.pickles import Placeholder
from distprobe.checkpoint.formats.section import FileSection, InMemory
from distprobe.checkpoint.formats.stored import (
    ITEM_SIZES,
    Shape,
    StoredTensor,
    as_shape,
    in_one_block,
    row_major,
)
from distprobe.checkpoint.problems import corrupt, truncated, unsupported

NPY_MAGIC = b"\x93NUMPY"
_PICKLED_ARRAY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
# JAX and Flax pickle these dtypes by the name of their class.
_ML_DTYPES = re.compile(r"(ml_dtypes|jax\.numpy)\.(bfloat16|float8_\w+)")


def holds_floats(dtype: np.dtype) -> bool:
    """Whether values of `dtype` could be NaN. `np.save` writes bfloat16 as untyped bytes."""
    if dtype.fields:
        return any(holds_floats(field[0].base) for field in dtype.fields.values())
    return dtype.kind in "fcV"


def stored_array(
    dtype: str, shape: Shape, data: FileSection, *, fortran: bool, big_endian: bool
) -> StoredTensor:
    """The array whose elements fill `data`."""
    strides = row_major(shape[::-1])[::-1] if fortran else None
    tensor = in_one_block(dtype, shape, data.source, data.start, strides)
    if tensor.nbytes != data.size:
        fault = truncated if tensor.nbytes > data.size else corrupt
        raise fault(
            f"an array of {dtype} {list(shape)} needs {tensor.nbytes:,} bytes and has {data.size:,}"
        )
    return replace(tensor, flags=("big_endian",) if big_endian else (), from_numpy=True)


def read_npy_header(section: FileSection) -> tuple[Shape, bool, np.dtype]:
    """An array's shape, whether it is in Fortran order, and its dtype. NumPy does the parsing."""
    if not NPY_MAGIC.startswith(head := section.peek(len(NPY_MAGIC))):
        raise corrupt(f"it starts with {head!r}, which np.save never writes")
    file: Any = section
    try:
        with warnings.catch_warnings():
            # NumPy advises to save files from Python 2 again.
            warnings.simplefilter("ignore")
            version = np.lib.format.read_magic(file)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise unsupported(f"it has version {version[0]}.{version[1]} of the .npy format")
            # Version 3 differs from version 2 only in the encoding of field names.
            if version == (1, 0):
                shape, fortran, dtype = np.lib.format.read_array_header_1_0(file)
            else:
                shape, fortran, dtype = np.lib.format.read_array_header_2_0(file)
    except (ValueError, SyntaxError, tokenize.TokenError) as error:
        if str(error).startswith("EOF: reading"):
            raise truncated(f"it ends at {section.size:,} bytes, inside its header") from None
        raise corrupt(f"an array's header is malformed ({str(error)[:80]!r})") from None
    return as_shape(shape), fortran, dtype


def pickled_bytes(value: Any) -> bytes:
    """Bytes, as any pickle protocol writes them. Those before 3 write Latin-1 text."""
    match value:
        case bytes():
            return value
        case str(text) | Placeholder("_codecs.encode", [str(text), *_]):
            return text.encode("latin-1")
        case Placeholder("builtins.bytes" | "builtins.bytearray", []):
            return b""
    raise TypeError("an array's data is not bytes")


def is_pickled_array(value: Placeholder) -> bool:
    return bool(_PICKLED_ARRAY.fullmatch(value.name))


def _pickled_dtype(dtype: Placeholder) -> str:
    """The name of a pickled dtype, or its type code if torch has no such dtype."""
    match dtype.args:
        case [Placeholder(name), *_] if found := _ML_DTYPES.fullmatch(name):
            return found[2]
        case [Placeholder(name), *_]:
            return name
        case [str(code), *_] if re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
            return np.dtype(code).name
        case [str(code), *_]:
            return code
    raise TypeError("an array's dtype is not a dtype")


def pickled_array(value: Placeholder, buffers: dict[int, InMemory]) -> StoredTensor | list[Any]:
    """A pickled array, or the elements of an array of objects. Text and dates give no elements.

    `buffers` remembers data by the object that held it, so that a pickle cannot multiply it.
    """
    if value.name.endswith("_frombuffer"):
        data, dtype, shape, order, *_ = value.args or ()
        if order not in ("C", "F"):
            raise unsupported("it holds an array whose axes are stored in another order")
        fortran = order == "F"
    else:
        # A masked array and other subclasses append their own state.
        state = value.state if isinstance(value.state[0], int) else (1, *value.state)
        _, shape, dtype, fortran, data, *_ = state
    name, shape = _pickled_dtype(dtype), as_shape(shape)
    if name.startswith("O") and isinstance(data, list):
        return data
    if name not in ITEM_SIZES:
        if re.fullmatch(r"[SUMm]\d+", name) or not math.prod(shape):
            return []
        raise unsupported(f"it holds an array of the dtype {name[:40]!r}")
    if id(data) not in buffers:
        buffers[id(data)] = InMemory(pickled_bytes(data))
    section = buffers[id(data)].section()
    big_endian = dtype.state[1] == ">"
    return stored_array(name, shape, section, fortran=bool(fortran), big_endian=big_endian)
