"""Copies of whole tensors: taken within a budget, and written beside their rows."""

import hashlib
import json
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
from distprobe.probe.output.device_budget import DeviceBudget
from distprobe.stats.transfer import HostCopy, bytes_to_host

# What may wait in memory for the writer, however large the budget on disk.
MAX_WAITING_BYTES = 4 << 30
# A GPU's tensor is converted and sent this many elements at a time, which bounds the temporaries.
CHUNK = 2**19 - 8


@dataclass(frozen=True, eq=False)
class Copy:
    """A tensor that is being copied to the host."""

    # `tensors`, `directions` or `md5`: the option that asked for it.
    purpose: str
    tensor: Tensor
    chunks: tuple[HostCopy, ...] = ()

    def ready(self) -> bool:
        """Whether `tensor` holds the values."""
        return all(chunk.ready() for chunk in self.chunks)


def _chunks(tensor: Tensor) -> Iterator[Tensor]:
    """Views that cover the tensor in row-major order."""
    if tensor.numel() <= CHUNK:
        yield tensor
    elif tensor.is_contiguous():
        yield from tensor.view(-1).split(CHUNK)
    elif rows := CHUNK // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row)


def _packed(chunks: Iterable[Tensor], device: torch.device) -> Iterator[Tensor]:
    """Whether each value is positive, eight to a byte, as `np.packbits` gives it."""
    shifts = torch.arange(7, -1, -1, dtype=torch.uint8, device=device)
    bits = shifts[:0]
    for chunk in chunks:
        bits = torch.cat([bits, (chunk > 0).flatten().to(torch.uint8)])
        whole = len(bits) // 8 * 8
        yield (bits[:whole].view(-1, 8) << shifts).sum(1, dtype=torch.uint8)
        bits = bits[whole:]
    if len(bits):
        yield (bits << shifts[: len(bits)]).sum(0, keepdim=True, dtype=torch.uint8)


def _real(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _values(tensor: Tensor, scale: float | Tensor | None) -> Tensor:
    if scale is not None:
        return (tensor.float() if tensor.element_size() < 4 else tensor) * (1 / scale)
    # Every 8-bit float is a bfloat16 too, which readers can open.
    return tensor.bfloat16() if tensor.is_floating_point() and tensor.element_size() < 2 else tensor


def _copy_at_once(purpose: str, tensor: Tensor, scale: float | Tensor | None) -> Copy:
    values = _values(tensor, scale)
    if purpose == "directions":
        return Copy(purpose, torch.from_numpy(np.packbits((values > 0).flatten().cpu().numpy())))
    dtype = torch.float32 if purpose == "md5" else values.dtype
    return Copy(purpose, values.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format))


def _copy_in_chunks(purpose: str, tensor: Tensor, scale: float | Tensor | None) -> Copy:
    chunks: Iterable[Tensor] = (_values(chunk, scale) for chunk in _chunks(tensor))
    shape, dtype = tuple(tensor.shape), _values(tensor.new_empty(0), scale).dtype
    if purpose == "directions":
        chunks = _packed(chunks, tensor.device)
        shape, dtype = ((tensor.numel() + 7) // 8,), torch.uint8
    elif purpose == "md5":
        chunks, dtype = (chunk.float() for chunk in chunks), torch.float32
    host = torch.empty(shape, dtype=dtype, device="cpu")
    # Not a view of `host` itself, which would keep it counted as waiting for the writer.
    room, sent = host.detach().view(-1).view(torch.uint8).numpy(), []
    for chunk in chunks:
        if size := chunk.nbytes:
            sent.append(bytes_to_host(chunk, room[:size]))
            room = room[size:]
    return Copy(purpose, host, tuple(sent))


class Budget:
    """Hands out copies while those written, and those still in memory, fit in `limit` bytes."""

    def __init__(self, limit: int, device: DeviceBudget, errors: ErrorReporter) -> None:
        self.written = 0
        self.device = device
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
        if tensor.layout != torch.strided or tensor.is_conj():
            dense = tensor.numel() * tensor.element_size()
            if not self.device.allows(tensor, dense, "a sparse or conjugate tensor is not saved"):
                return None
        make = _copy_in_chunks if tensor.is_cuda and tensor.numel() else _copy_at_once
        copy = make(purpose, _real(tensor), scale)
        self._reserve(size)
        weakref.finalize(copy.tensor, self._reserve, -size)
        return copy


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
