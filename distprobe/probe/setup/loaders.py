"""Follows a DataLoader: its sampler, its epochs, and fingerprints of its first batches."""

import random
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.setup.facts import Fact

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_RESEEDS = {"get_worker_info", "seed", "manual_seed", "default_rng", "Random", "RandomState"}
_PER_SAMPLE = ("__getitem__", "__getitems__", "__iter__", "__call__")
# So many batches are fingerprinted, each from so many of a field's bytes.
_BATCHES, _BYTES, _FIELDS = 48, 2**16, 4
_MOST_EPOCHS = 8


def _attributes(holder: Any) -> dict[str, Any]:
    return {**vars(type(holder)), **getattr(holder, "__dict__", {})}


def _samplers(loader: Any) -> list[Any]:
    """The loader's batch sampler and the samplers inside it, outermost first."""
    found: list[Any] = []
    waiting = [loader.batch_sampler, loader.sampler]
    while waiting and len(found) < _FIELDS * 2:
        if (sampler := waiting.pop(0)) is not None and not any(sampler is s for s in found):
            found.append(sampler)
            waiting[:0] = [_attributes(sampler).get(key) for key in ("batch_sampler", "sampler")]
    return found


def _parts(holder: Any, depth: int = 0) -> Iterator[Any]:
    """A data set, and the data sets and transforms inside it."""
    yield holder
    for key in ("dataset", "datasets", "transform", "transforms") if depth < _FIELDS else ():
        if (inner := _attributes(holder).get(key)) is not None:
            for part in inner[:_FIELDS] if isinstance(inner, list | tuple) else [inner]:
                yield from _parts(part, depth + 1)


def forked_generator(loader: Any) -> str | None:
    """A generator that the code of each sample uses, and that nothing seeds for each worker."""
    if loader.num_workers < 2 or loader.worker_init_fn is not None:
        return None
    for part in (*_parts(loader.dataset), loader.collate_fn):
        attributes = _attributes(part)
        # Anything that the class's methods mention may reseed it, but for the constructor.
        codes = {k: v.__code__ for k, v in attributes.items() if hasattr(v, "__code__")}
        if any(_RESEEDS & set(code.co_names) for k, code in codes.items() if k != "__init__"):
            continue
        for method in _PER_SAMPLE:
            for name in codes[method].co_names if method in codes else ():
                held = attributes.get(
                    name, getattr(attributes[method], "__globals__", {}).get(name)
                )
                if isinstance(held, _GENERATORS):
                    return f"{type(part).__name__}.{method} draws from `{name}`"
    return None


def _fingerprint(tensor: Tensor) -> int:
    values = tensor.detach().reshape(-1)
    spread = values[:: max(1, values.nbytes // _BYTES) | 1].clone()
    return zlib.crc32(spread.view(torch.uint8).numpy().tobytes())


class LoaderTally:
    """What one loader has given. It holds nothing of the loader."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        samplers = _samplers(loader)
        iterable = isinstance(loader.dataset, IterableDataset)
        self._described: Fact = {
            "dataset": type(loader.dataset).__name__,
            "iterable": iterable,
            "workers": loader.num_workers,
            "batch_size": loader.batch_size,
            "samplers": [type(sampler).__name__ for sampler in samplers],
            "forked_generator": forked_generator(loader),
        }
        for sampler in samplers:
            if isinstance(sampler, DistributedSampler):
                keys = ("num_replicas", "rank", "seed", "shuffle")
                split = {key: int(getattr(sampler, key)) for key in keys if key in vars(sampler)}
                own_order = type(sampler).__iter__ is not DistributedSampler.__iter__
                self._described |= {} if own_order else {"split": split}
            if type(sampler).__name__ == "BatchSamplerShard":
                self._described["processes"] = sampler.num_processes
        self.batches = self.trained = self.epochs = self.finished = 0
        # The step that its first batch went into, and that of each of its first epochs.
        self.starts: list[int] = []
        self._sampler_epochs: list[int] = []
        self._position = self._epochs_trained = self._second = 0
        # The samples in its first batches, and the shapes that one sample has had.
        self.rows = 0
        self.shapes: set[torch.Size] = set()
        # The shapes of the tensors in the first batch, and how many later ones had just those.
        self._first_shapes: list[list[int]] = []
        self._alike = 0
        # For each field, the position in its epoch and the fingerprint of each first batch.
        self._fields: dict[str, list[tuple[int, int]]] = defaultdict(list)

    def epoch_begins(self, loader: DataLoader[Any]) -> None:
        self.epochs, self._position = self.epochs + 1, 0
        if self.epochs <= _MOST_EPOCHS:
            split = (s for s in _samplers(loader) if isinstance(s, DistributedSampler))
            self._sampler_epochs += [int(getattr(s, "epoch", 0)) for s in split][:1]

    def gave(self, batch: Any) -> None:
        self.batches += 1
        self._position += 1
        if self.batches > _BATCHES:
            self.shapes.clear()
            return
        found = [(k, t) for k, t in tensors_in(batch) if type(t) is Tensor and not t.is_nested]
        shapes = [list(tensor.shape) for _, tensor in found[: 4 * _FIELDS]]
        self._first_shapes = self._first_shapes or shapes
        self._alike += self._position > 1 and shapes == self._first_shapes
        if found and found[0][1].ndim > 1:
            self.rows += len(found[0][1])
            self.shapes.add(found[0][1].shape[1:])
        for slot, tensor in found[:_FIELDS]:
            if tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_quantized:
                # Masks and sorted labels repeat in a sound loader.
                detailed = tensor.is_floating_point() or (tensor.ndim > 1 and "mask" not in slot)
                if detailed and tensor.numel() > 1:
                    self._fields[slot].append((self._position - 1, _fingerprint(tensor)))

    def was_trained_on(self, step: int) -> None:
        self.trained += 1
        if self.trained <= 2:
            self._second = step
        if self._epochs_trained < self.epochs and len(self.starts) < _MOST_EPOCHS:
            self._epochs_trained = self.epochs
            self.starts.append(step)

    def fact(self) -> Fact:
        counts = ("batches", "trained", "epochs", "finished")
        fields = {
            # As text, since the record gives each number of a list a line.
            slot: " ".join(f"{position}:{content:x}" for position, content in batches)
            for slot, batches in self._fields.items()
        }
        return {
            "fact": "loader",
            "step": self.starts[0],
            "second": self._second,
            **self._described,
            **{key: getattr(self, key) for key in counts},
            "starts": list(self.starts),
            "sampler_epochs": list(self._sampler_epochs),
            "fields": fields,
            "shapes": self._first_shapes,
            "alike": self._alike,
        }
