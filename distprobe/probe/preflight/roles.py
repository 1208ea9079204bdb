"""Works out what each input of a call is for: the data, its padding, its documents, its labels."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from distprobe.probe.preflight.targets import Target

_LABELS = re.compile(r"(?i)label|(^|[._])(y|targets?)$|_positions$")
_NOT_DATA = re.compile(r"(?i)mask|pad|pos|len|seq|cache|past|hidden$|state$|doc|segment|type_id")
_DOCUMENTS = re.compile(r"(?i)doc|segment|seq(uence)?_id|pack")
# So many targets must equal the next input, and at least this share of them.
_LEAST_TARGETS, _AGREEMENT = 8, 0.9


@dataclass(frozen=True)
class Causal:
    """The job trains each position of the input `slot` to predict the next, along `axis`."""

    slot: str
    axis: int
    # By sample and position: whether the next input is a target there.
    trained: Tensor


def is_label(slot: str) -> bool:
    return bool(_LABELS.search(slot))


def main_input(inputs: Mapping[str, Tensor]) -> str | None:
    """The first input that holds the samples themselves."""
    usable = [slot for slot, x in inputs.items() if x.dim() > 1 and x.dtype != torch.bool]
    usable = [slot for slot in usable if not is_label(slot)]
    plain = [slot for slot in usable if not _NOT_DATA.search(slot)]
    return next(iter(plain or usable), None)


def by_sample(tensor: Tensor, axis: int) -> Tensor:
    """A view with the samples first and the positions, which lie along `axis`, second."""
    return tensor.movedim(axis, 1) if axis else tensor.transpose(0, 1)


def _trained(data: Tensor, axis: int, target: Tensor, counted: Tensor) -> Tensor | None:
    """Where `target` is the next input along `axis`, if it is that nearly everywhere."""
    length = data.shape[axis]
    for kept in (length, length - 1):
        shape = (*data.shape[:axis], kept, *data.shape[axis + 1 :])
        if target.numel() != data.numel() // length * kept or length < 3:
            continue
        targets = by_sample(target.reshape(shape), axis)[:, : length - 1]
        inputs = by_sample(data, axis).to(target.dtype)

        def everywhere(equal: Tensor) -> Tensor:
            return equal.reshape(*equal.shape[:2], -1).all(2)

        active = everywhere(by_sample(counted.reshape(shape), axis)[:, : length - 1])
        follows = everywhere(targets == inputs[:, 1:]) & active
        # Where an input repeats, its successor tells nothing.
        telling = active & ~everywhere(inputs[:, 1:] == inputs[:, :-1])
        if (telling & follows).sum() >= max(_LEAST_TARGETS, _AGREEMENT * int(telling.sum())):
            return follows
    return None


def find_causal(inputs: Mapping[str, Tensor], targets: Sequence[Target]) -> Causal | None:
    """The input whose next element is the target of a loss function, if there is one."""
    for target in targets:
        values, counted = target.values.cpu(), target.counted.cpu()
        for slot, data in inputs.items():
            if (
                is_label(slot)
                or data.dim() < 2
                or data.is_floating_point() != values.is_floating_point()
            ):
                continue
            for axis in (1, 0, 2)[: min(data.dim(), 3)]:
                trained = _trained(data.cpu(), axis, values, counted)
                if trained is not None:
                    return Causal(slot, axis, trained)
    return None


def at_an_end(marked: Tensor) -> bool:
    """Whether all rows are marked only at the start, or all only at the end, and none wholly."""
    steps = marked.int().diff(dim=1)
    one_sided = bool((steps >= 0).all() or (steps <= 0).all())
    return one_sided and bool(marked.any()) and not marked.all(1).any()


def _is_uniform(values: Tensor) -> bool:
    return bool((values == values[0]).all())


def _masks(inputs: Mapping[str, Tensor], shape: Sequence[int]) -> Iterator[tuple[str, Tensor]]:
    for slot, mask in inputs.items():
        if re.search("(?i)mask|pad|valid", slot) and not re.search(
            "(?i)loss|label|resp|comp", slot
        ):
            if tuple(mask.squeeze().shape) == tuple(shape) and len(mask.unique()) == 2:
                yield slot, mask.cpu().reshape(*shape) != 0


def find_padding(
    inputs: Mapping[str, Tensor], name: str, data: Tensor
) -> tuple[str | None, Tensor] | None:
    """The mask that tells the model of padding, if any, and the padded positions of `data`.

    Jobs differ in what a mask's ones mean, so padding is the side on which the data is constant.
    """
    for slot, mask in _masks(inputs, data.shape[:2]):
        sides = [side for side in (~mask, mask) if at_an_end(side)]
        uniform = [side for side in sides if side.sum() > 1 and _is_uniform(data[side])]
        if len(uniform) == 1:
            return slot, uniform[0]
        own = slot.endswith("attention_mask") and ("decoder" in slot) == ("decoder" in name)
        if own and not mask.is_floating_point() and at_an_end(~mask):
            return slot, ~mask
    if data.dim() == 2 and not data.is_floating_point():
        for end in (data[:, -1], data[:, 0]):
            padded = data == end.mode().values
            lengths = padded.sum(1)
            if at_an_end(padded) and len(lengths.unique()) > 2 and lengths.max() > 2:
                told = (slot for slot in inputs if re.search("(?i)mask|len", slot))
                told = (slot for slot in told if not re.search("(?i)loss|label", slot))
                return next(told, None), padded
    return None


def find_documents(inputs: Mapping[str, Tensor], data: Tensor) -> tuple[str, Tensor] | None:
    """The input that says where packed documents start, and each position's document in its row."""
    for slot, given in inputs.items():
        if given.is_floating_point() or given.dtype == torch.bool:
            continue
        given = given.cpu()
        if given.shape == data.shape[:2]:
            steps = given.diff(dim=1)
            if re.search("(?i)pos", slot):
                # Padding has constant positions, and is no document.
                starts = (steps < 0) & (steps.roll(1, 1) == 1) & (steps.roll(-1, 1) == 1)
            elif _DOCUMENTS.search(slot) or ("mask" in slot and given.max() > 1):
                starts = steps > 0
            else:
                continue
            starts = torch.cat([torch.zeros_like(starts[:, :1]), starts], 1)
        elif re.search("cu_seq", slot) and given.dim() == 1 and len(data) == 1:
            starts = torch.isin(torch.arange(data.shape[1], device="cpu"), given[1:])[None]
        else:
            continue
        if starts.any():
            return slot, starts.cumsum(1)
    return None


def find_pair_mask(inputs: Mapping[str, Tensor], data: Tensor) -> tuple[str, Tensor] | None:
    """A mask with an entry for each pair of positions, and by sample the pairs that it allows.

    A position may attend to itself, which tells what the mask's values mean.
    """
    n, length = data.shape[:2]
    for slot, mask in inputs.items():
        if "mask" in slot.lower() and mask.shape[-2:] == (length, length) and length != n:
            if (mask.dim() == 2 or len(mask) in (1, n)) and len(mask.unique()) == 2:
                pairs = mask.cpu().reshape(1 if mask.dim() == 2 else len(mask), -1, length, length)
                own = pairs.diagonal(dim1=2, dim2=3).flatten().float().mode().values
                return slot, (pairs.float() == own).any(1).expand(n, -1, -1)
    return None
