"""Reads the whole tensors that a run saved, joined across ranks."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from distprobe.format.errors import InputError, suggest
from distprobe.format.folder import RunFolder
from distprobe.format.ranges import format_numbers
from distprobe.format.tensors import METADATA_KEY, SavedTensor
from distprobe.format.version import check_version

_MAX_HEADER = 100 << 20
_TYPES = {
    **{f"{letter}{8 * n}": f"<{letter.lower()}{n}" for letter in "FIU" for n in (1, 2, 4, 8)},
    **{"BOOL": "?", "BF16": "<u2"},
}


@dataclass(frozen=True)
class StoredPiece:
    """A saved piece, and where its bytes are."""

    saved: SavedTensor
    path: Path
    stored_dtype: str
    stored_shape: tuple[int, ...]
    offset: int

    def read(self) -> np.ndarray:
        """This rank's piece. NumPy has no bfloat16, so that comes as float32, with equal values."""
        count = math.prod(self.stored_shape)
        array = np.fromfile(self.path, _TYPES[self.stored_dtype], count, offset=self.offset)
        if array.size != count:
            raise InputError(f"{self.path} is cut short: {self.saved.name} is not all there")
        if self.saved.directions:
            bits = np.unpackbits(array, count=math.prod(self.saved.shape))
            return bits.astype(bool).reshape(self.saved.shape)
        if self.stored_dtype == "BF16":
            array = (array.astype(np.uint32) << 16).view(np.float32)
        elif self.saved.dtype.startswith("complex"):
            return (array[0::2] + 1j * array[1::2]).reshape(self.saved.shape)
        return array.reshape(self.stored_shape)


def _pieces_in(path: Path) -> list[StoredPiece]:
    known = {field.name for field in fields(SavedTensor)}
    try:
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, _MAX_HEADER)))
        about = json.loads(header["__metadata__"][METADATA_KEY])
        check_version(about["format_version"], path)
        return [
            StoredPiece(
                SavedTensor(**{name: value for name, value in saved.items() if name in known}),
                path,
                header[key]["dtype"],
                tuple(header[key]["shape"]),
                8 + size + header[key]["data_offsets"][0],
            )
            for key, saved in about["tensors"].items()
        ]
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise InputError(f"{path} is damaged, or not one of distprobe's tensor files") from None


def saved_tensors(folder: RunFolder, step: int | None = None) -> list[StoredPiece]:
    """The pieces that the run holds, of one step or of all."""
    pattern = f"attempt-*/step-{'*' if step is None else f'{step:06d}'}/*.safetensors"
    return [piece for path in sorted(folder.tensors.glob(pattern)) for piece in _pieces_in(path)]


def join(pieces: Iterable[StoredPiece]) -> np.ndarray:
    """The tensor that these pieces, of one name, step and call, make up."""
    pieces = sorted(pieces, key=lambda piece: piece.saved.rank)
    first = pieces[0].saved
    what = f"the {first.kind} of {first.name} at step {first.step}"
    ranks = format_numbers(piece.saved.rank for piece in pieces)
    if first.layout == "local" or len({piece.saved.first_rank for piece in pieces}) > 1:
        if len(pieces) > 1:
            raise InputError(f"ranks {ranks} each have their own {what[4:]}; choose one with rank=")
        return pieces[0].read()
    summed = first.layout == "partial"
    if not summed:
        pieces = list({piece.saved.shard: piece for piece in reversed(pieces)}.values())
    needed = (first.n_shards or 1) * ((first.n_replicas or 1) if summed else 1)
    if len(pieces) < needed or (summed and first.directions):
        raise InputError(
            f"{what} needs {needed} pieces of its values, and ranks {ranks} saved {len(pieces)}; "
            "rank= gives one rank's piece"
        )
    parts = [(piece.saved.spans, piece.read()) for piece in pieces]
    whole = np.zeros(first.global_shape, parts[0][1].dtype)
    for spans, part in parts:
        target = whole if spans is None or len(spans) == whole.ndim else whole.reshape(-1)
        index: Any = ...
        if spans is not None:
            runs = [[np.arange(start, start + n) for start, n in dim] for dim in spans]
            index = np.ix_(*(np.concatenate([*run, np.empty(0, int)]) for run in runs))
            part = part.reshape([axis.size for axis in index])
        target[index] = target[index] + part * (first.reduce_scale or 1) if summed else part
    return whole


def load_tensor(
    folder: RunFolder,
    name: str,
    *,
    step: int,
    kind: str = "grad",
    slot: str = "",
    call: int = 0,
    rank: int | None = None,
    attempt: int | None = None,
    directions: bool = False,
) -> np.ndarray:
    """A saved tensor joined across shards, or with `rank` the piece that this rank held."""
    pieces = saved_tensors(folder, step)
    if not pieces:
        steps = {int(path.name[5:]) for path in folder.tensors.glob("attempt-*/step-[0-9]*")}
        remedy = f"it has steps {format_numbers(steps)}" if steps else "set probe.NAME.tensors=true"
        raise InputError(f"{folder.root} has no whole tensors of step {step}; {remedy}")
    attempt = max(piece.saved.attempt for piece in pieces) if attempt is None else attempt
    wanted = {"attempt": attempt, "kind": kind, "name": name, "slot": slot, "call": call}
    wanted |= {"directions": directions} | ({} if rank is None else {"rank": rank})
    for key, value in wanted.items():
        there = sorted({getattr(piece.saved, key) for piece in pieces})
        pieces = [piece for piece in pieces if getattr(piece.saved, key) == value]
        if not pieces:
            remedy = suggest(value, there) if isinstance(value, str) else ""
            raise InputError(
                f"no tensor with {key}={value!r} was saved at step {step}"
                + (remedy or f"; there is {', '.join(map(repr, there[:8]))}")
            )
    return join(pieces) if rank is None else pieces[0].read()
