"""Tells whose weights an object holds that is being saved, without reading any values."""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import is_dtensor, local_values
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item

_MAX_DEPTH = 6
# A longer list is data, and only its start is looked at.
_MAX_LIST = 1000


@dataclass(frozen=True)
class Handed:
    """A tensor that a save was given. `attribute` is the end of its key, such as `weight`."""

    attribute: str
    numel: int
    address: int | None
    dtype: torch.dtype


def address(tensor: Tensor) -> int | None:
    """Where this rank's values start in memory, or None if that cannot be told."""
    if is_dtensor(tensor):
        with quietly():
            tensor = local_values(tensor)
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided:
        return tensor.data_ptr() or None
    return None


def _tensors(value: Any, key: str, depth: int) -> Iterator[tuple[str, Tensor]]:
    children: Any = ()
    if isinstance(value, Tensor):
        # A lone tensor has no name to be matched by.
        if depth and not (nn.parameter.is_lazy(value) or value.is_nested):
            yield key, value
    elif isinstance(value, nn.Module):
        children = (*value.named_parameters(), *value.named_buffers())
    elif isinstance(value, dict):
        children = list(dict.items(value))
    elif isinstance(value, list | tuple):
        children = enumerate(islice(value, _MAX_LIST))
    if depth < _MAX_DEPTH:
        for name, child in children:
            if not isinstance(child, int | float | str):
                yield from _tensors(child, name if isinstance(name, str) else "", depth + 1)


def handed_tensors(saved: Any) -> list[Handed]:
    return [
        Handed(key.rpartition(".")[2], math.prod(tensor.shape), address(tensor), tensor.dtype)
        for key, tensor in _tensors(saved, "", 0)
    ]


_sizes: weakref.WeakKeyDictionary[Model, Mapping[int, set[str]]] = weakref.WeakKeyDictionary()


def parameter_sizes(model: Model) -> Mapping[int, set[str]]:
    """For each size of a parameter or of this rank's part of one, those parameters' attributes."""
    if model not in _sizes:
        sizes: dict[int, set[str]] = {}
        for weight in model.parameters:
            if (value := weight.value()) is not None:
                tensor, layout = value
                for shape in (tensor.shape, layout.global_shape or tensor.shape):
                    sizes.setdefault(math.prod(shape), set()).add(weight.attribute)
        _sizes[model] = sizes
    return _sizes[model]


def named_like(model: Model, handed: Sequence[Handed]) -> list[Handed]:
    """The tensors that have the attribute and the size of one of the model's parameters."""
    sizes = parameter_sizes(model)
    return [tensor for tensor in handed if tensor.attribute in sizes.get(tensor.numel, ())]


def narrowed(items: Iterable[Item], handed: Sequence[Handed]) -> Iterator[Item]:
    """Cast, one by one, the tensors whose namesakes the save has in a narrower float dtype."""
    dtypes, own = defaultdict(set), {tensor.address for tensor in handed}
    for tensor in handed:
        if tensor.dtype in (torch.float16, torch.bfloat16, torch.float32):
            dtypes[tensor.attribute, tensor.numel].add(tensor.dtype)
    for item in items:
        values = item.tensor
        if values is None or not values.is_floating_point() or (address(values) or 0) in own:
            continue
        attribute, whole = item.name.rpartition(".")[2], item.layout.global_shape or values.shape
        for dtype in dtypes[attribute, math.prod(whole)]:
            if dtype.itemsize < values.itemsize:
                with quietly():
                    cast = values.detach().to(dtype)
                yield item._replace(tensor=cast)


def addresses(model: Model) -> set[int]:
    values = (weight.value() for weight in model.parameters)
    return {found for value in values if value and (found := address(value[0]))}
