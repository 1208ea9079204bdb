"""The manifest: its records, and its JSON form."""

import json
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from distprobe.checkpoint.problems import Problem
from distprobe.checkpoint.read.listing import SKIPPED_FOLDERS
from distprobe.format.errors import InputError
from distprobe.format.text import open_text, read_json
from distprobe.format.typed import typed
from distprobe.format.version import check_version, library_versions

FORMAT = "distprobe-manifest"
MANIFEST_VERSION = 1
MAX_MANIFEST = 2_000_000_000
MAX_JSON_KEYS = 1000
SKETCH = 64
_HASHING = {
    "file_sha256": "SHA-256 of the file's bytes, links followed",
    "tensor_sha256": "SHA-256 of the whole tensor's elements, row-major and little-endian;"
    " a quantised GGUF tensor's elements are its decoded float32 values",
    "fingerprint": "as in a run's rows: a 64-bit sum over each element's index and bits",
    "sketch": f"as in a run's rows: a count sketch of {SKETCH} float32 over finite values",
    "skipped_folders": list(SKIPPED_FOLDERS),
}


@dataclass(frozen=True)
class FileRecord:
    path: str
    size: int
    sha256: str
    format: str | None = None
    json_keys: tuple[str, ...] | None = None
    n_json_keys: int | None = None


@dataclass(frozen=True)
class TensorRecord:
    name: str
    file: str
    part: str
    # Its name in the model; None for optimizer state, averages, counters and the like.
    weight: str | None
    dtype: str
    shape: tuple[int, ...]
    n_nan: int
    n_inf: int
    l2: float | None
    min: float | None
    max: float | None
    sha256: str
    fingerprint: str
    sketch: tuple[float, ...] | None
    # An earlier tensor of the same part that is the same storage.
    tied_to: str | None = None
    # One rank's piece of a tensor whose other pieces are not in the checkpoint.
    piece: bool = False
    # Its bytes are 4-bit codes in a float dtype, so it has hashes and no statistics.
    packed: bool = False

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def content(self) -> tuple[str, tuple[int, ...], str]:
        """Equal for tensors that are the same, bit for bit."""
        return self.dtype, self.shape, self.sha256


@dataclass(frozen=True)
class CheckpointRecord:
    label: str
    path: str
    exists: bool
    # The folder that the files' paths start from.
    root: str = ""
    files: tuple[FileRecord, ...] = ()
    tensors: tuple[TensorRecord, ...] = ()
    problems: tuple[Problem, ...] = ()


LIBRARIES = ("torch", "numpy", "numba", "safetensors", "transformers")


def _dump(value: Any, depth: int = 0) -> str:
    """JSON with a line for each file and tensor, so that line tools work on it."""
    pad = "\n" + "  " * (depth + 1)
    if isinstance(value, CheckpointRecord) or depth == 0:
        items = vars(value) if depth else value
        lines = [f"{pad}{json.dumps(key)}: {_dump(item, depth + 1)}" for key, item in items.items()]
        return "{" + ",".join(lines) + pad[:-2] + "}"
    if isinstance(value, tuple) and value:
        return "[" + ",".join(pad + _dump(item, depth + 1) for item in value) + pad[:-2] + "]"
    return json.dumps(value, default=vars, allow_nan=False)


def manifest_json(checkpoints: Sequence[CheckpointRecord]) -> str:
    head = {"format": FORMAT, "format_version": MANIFEST_VERSION}
    record = {
        "hashing": _HASHING,
        "versions": library_versions(*LIBRARIES),
    }
    return _dump({**head, **record, "checkpoints": tuple(checkpoints)}) + "\n"


def is_manifest(path: Path) -> bool:
    """Whether `path` is a manifest in JSON, even one that another tool has reformatted."""
    if not path.is_file() or (size := path.stat().st_size) > MAX_MANIFEST:
        return False
    with open_text(path, errors="replace") as file:
        text = file.read(4096)
        if not re.match(r'\s*\{\s*"', text):
            return False
        if FORMAT not in text and size > len(text):
            text += file.read()
    return bool(re.search(rf'"format"\s*:\s*"{FORMAT}"', text))


def read_manifest(path: Path) -> tuple[CheckpointRecord, ...]:
    remedy = "give a JSON file that 'distprobe manifest' or a merge wrote"
    if not path.is_file():
        raise InputError(f"{path} {'is no file' if path.exists() else 'does not exist'}; {remedy}")
    if path.stat().st_size > MAX_MANIFEST:
        raise InputError(f"{path} is over the limit of {MAX_MANIFEST:,} bytes; {remedy}")
    if not is_manifest(path):
        raise InputError(f"{path} is not a manifest; {remedy}")
    match read_json(path):
        case {"format_version": int(number), **rest}:
            check_version(number, path, MANIFEST_VERSION)
            try:
                return typed(tuple[CheckpointRecord, ...], rest.get("checkpoints"), "checkpoints")
            except ValueError as error:
                raise InputError(f"{path} is damaged: {error}; {remedy}") from None
    raise InputError(f"{path} has no format_version; {remedy}")
