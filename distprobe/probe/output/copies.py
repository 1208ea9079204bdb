"""Copies of whole tensors: taken within a budget, and written beside their rows."""

import hashlib
import json
import threading
import uuid
import weakref
from collections import defaultdict
from dataclasses import asdict, dataclass

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor

from distprobe.format.atomic import atomic_path
from distprobe.format.folder import RunFolder
from distprobe.format.tensors import METADATA_KEY, SavedTensor, step_folder
from distprobe.format.version import FORMAT_VERSION
from distprobe.probe.errors import ErrorReporter

# What may wait in memory for the writer, however large the budget on disk.
MAX_WAITING_BYTES = 4 << 30


@dataclass(frozen=True, eq=False)
class Copy:
    """A tensor that is being copied to the host. It is there once its row's statistics are."""

    # `tensors`, `directions` or `md5`: the option that asked for it.
    purpose: str
    tensor: Tensor


def _packed(bits: Tensor) -> Tensor:
    bits = bits.flatten()
    if bits.is_cpu:
        return torch.from_numpy(np.packbits(bits.numpy()))
    octets = torch.nn.functional.pad(bits.to(torch.uint8), (0, -bits.numel() % 8)).view(-1, 8)
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=bits.device)
    return (octets << shifts).sum(1, dtype=torch.uint8)


def _values(tensor: Tensor, scale: float | Tensor | None) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    if scale is not None:
        return (tensor.float() if tensor.element_size() < 4 else tensor) * (1 / scale)
    # Every 8-bit float is a bfloat16 too, which readers can open.
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.element_size() < 2 else tensor


class Budget:
    """Hands out copies while those written, and those still in memory, fit in `limit` bytes."""

    def __init__(self, limit: int, errors: ErrorReporter) -> None:
        self.written = 0
        self._limit = limit
        self._errors = errors
        self._waiting = 0
        self._lock = threading.RLock()

    def _reserve(self, size: int) -> None:
        with self._lock:
            self._waiting += size

    def copy(self, purpose: str, tensor: Tensor, scale: float | Tensor | None) -> Copy | None:
        width = tensor.element_size() if scale is None and purpose == "tensors" else 4
        size = (tensor.numel() + 7) // 8 if purpose == "directions" else tensor.numel() * width
        if self._waiting + size > MAX_WAITING_BYTES:
            self._errors.warn("waiting", "whole tensors are left out: the disk cannot keep up")
            return None
        if purpose != "md5" and self.written + self._waiting + size > self._limit:
            self._errors.warn(
                "budget",
                f"whole tensors are left out: tensors_budget, {self._limit:,} bytes a rank, is "
                "spent; raise it, or select fewer steps and names",
            )
            return None
        values = _values(tensor, scale)
        if purpose == "directions":
            values = _packed(values > 0)
        host = values.to(
            "cpu",
            torch.float32 if purpose == "md5" else values.dtype,
            non_blocking=True,
            copy=True,
            memory_format=torch.contiguous_format,
        )
        self._reserve(size)
        weakref.finalize(host, self._reserve, -size)
        return Copy(purpose, host)


def md5_of(copies: tuple[Copy, ...]) -> str | None:
    for copy in copies:
        if copy.purpose == "md5":
            return hashlib.md5(copy.tensor.numpy().tobytes(), usedforsecurity=False).hexdigest()
    return None


def write_tensors(folder: RunFolder, pieces: list[tuple[SavedTensor, Tensor]]) -> int:
    """Write one rank's pieces, a file for each step. Returns their size in bytes."""
    steps: dict[int, dict[str, tuple[SavedTensor, Tensor]]] = defaultdict(dict)
    for saved, tensor in pieces:
        label = "directions" if saved.directions else saved.kind
        key = "/".join([label, saved.name, saved.slot, str(saved.call), str(saved.first_rank)])
        steps[saved.step][key] = (saved, tensor)
    for step, entries in steps.items():
        first = next(iter(entries.values()))[0]
        about = {
            "format_version": FORMAT_VERSION,
            "run_id": folder.run_id,
            "tensors": {key: asdict(saved) for key, (saved, _) in entries.items()},
        }
        name = f"rank-{first.rank:05d}-{uuid.uuid4().hex[:8]}.safetensors"
        path = step_folder(folder, first.attempt, step) / name
        folder.shards.stat()
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {key: tensor for key, (_, tensor) in entries.items()}
        with atomic_path(path) as temporary:
            temporary.write_bytes(save(tensors, {METADATA_KEY: json.dumps(about)}))
    return sum(tensor.nbytes for _, tensor in pieces)
