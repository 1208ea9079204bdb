"""Undoes what an export did to a weight, where that is exact: a transposition, or a wider dtype.

The float32 master of a weight is wider too, and rounds to the weight.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from distprobe.checkpoint.formats.stored import ITEM_SIZES, Shape
from distprobe.checkpoint.live.content import same_norm
from distprobe.checkpoint.live.held import LiveTensor
from distprobe.checkpoint.manifest.records import TensorRecord

_FLOATS = ("float64", "float32", "float16", "bfloat16")


class Form(NamedTuple):
    """A way to read a tensor of the file."""

    dtype: str
    transposed: bool


# Gives the fingerprint of the tensor at a position, when it is read in a form.
FingerprintAs = Callable[[int, Form], str]


def _forms(tensor: TensorRecord, by_shape: dict[Shape, list[LiveTensor]]) -> Iterator[Form]:
    """The forms in which it could be a live tensor."""
    alike = {one.dtype for one in (*by_shape[tensor.shape], *by_shape[tensor.numel,])}
    yield from (Form(d, False) for d in sorted(alike - {tensor.dtype}) if _narrows(tensor, d))
    turned = by_shape[tensor.shape[::-1]] if len(tensor.shape) == 2 else []
    # Reading across rows is slow, so the norm must agree first.
    alike = {one.dtype for one in turned if same_norm([tensor.l2], [one.l2])}
    yield from (Form(d, True) for d in sorted(alike) if d == tensor.dtype or _narrows(tensor, d))


def _narrows(tensor: TensorRecord, dtype: str) -> bool:
    return dtype in _FLOATS and ITEM_SIZES[dtype] < ITEM_SIZES[tensor.dtype]


def as_held(
    tensors: Sequence[TensorRecord], live: Sequence[LiveTensor], fingerprint_as: FingerprintAs
) -> list[TensorRecord]:
    """`tensors`, with each exported weight described in the form that the ranks held."""
    known = {(one.dtype, f) for one in live for f in one.every_fingerprint}
    by_shape: dict[Shape, list[LiveTensor]] = defaultdict(list)
    for one in live:
        by_shape[one.shape].append(one)
    tried, proven = {}, set()
    for number, tensor in enumerate(tensors):
        plain = tensor.dtype in _FLOATS and tensor.numel and not (tensor.piece or tensor.packed)
        if plain and tensor.weight and (tensor.dtype, tensor.fingerprint) not in known:
            for form in _forms(tensor, by_shape):
                tried[number, form] = fingerprint = fingerprint_as(number, form)
                # A constant shows nothing, and a square matrix may have been turned by mistake.
                square = form.transposed and tensor.shape[0] == tensor.shape[1]
                if (form.dtype, fingerprint) in known and tensor.min != tensor.max and not square:
                    proven.add((tensor.part, form))
    found = list(tensors)
    for (number, form), fingerprint in tried.items():
        tensor = tensors[number]
        # Where the rest of the file is wider, a tensor that matches nothing is compared so too.
        wider = not form.transposed and found[number] is tensor
        wider = wider and all(one.dtype != tensor.dtype for one in by_shape[tensor.shape])
        if (tensor.part, form) in proven and (wider or (form.dtype, fingerprint) in known):
            shape = tensor.shape[::-1] if form.transposed else tensor.shape
            found[number] = replace(tensor, dtype=form.dtype, shape=shape, fingerprint=fingerprint)
    return found
