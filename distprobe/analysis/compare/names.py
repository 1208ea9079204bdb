"""Pairs each tensor of one run with its counterpart in the other."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from distprobe.format.errors import ConfigError, suggest
from distprobe.format.patterns import Pattern


class Tensor(NamedTuple):
    """A tensor of one run, over all its steps."""

    kind: str
    name: str
    slot: str = ""
    first_rank: int = 0


class Pair(NamedTuple):
    """One tensor in both runs. `label` is its name in the first, with its stage if it needs one."""

    label: str
    a: Tensor
    b: Tensor


@dataclass(frozen=True)
class Matching:
    pairs: list[Pair]
    # The unpaired tensors, each with its label. Kinds that the other run lacks altogether are left
    # out.
    only_a: dict[Tensor, str]
    only_b: dict[Tensor, str]


def _renamer(old: str, new: str) -> Callable[[Tensor], str | None]:
    """A function that gives a tensor's new name, or None if `old` does not name it."""
    if old.startswith("re:"):
        try:
            regex = re.compile(old[3:])
            regex.sub(new, "")
        except (re.error, IndexError, RecursionError, OverflowError) as error:
            raise ConfigError(f"cannot map {old[:60]!r} to {new[:60]!r}: {error}") from None
        return lambda t: regex.sub(new, t.name, count=1) if regex.search(t.name) else None
    staged = re.fullmatch(r"(.*)@([0-9]{1,9})", old)
    prefix, stage = (staged[1], int(staged[2])) if staged else (old, None)
    head = prefix.rstrip(".").split(".") if prefix else []

    def rename(tensor: Tensor) -> str | None:
        parts = tensor.name.split(".")
        if parts[: len(head)] != head or stage not in (None, tensor.first_rank):
            return None
        return ".".join(filter(None, [new.rstrip("."), *parts[len(head) :]]))

    return rename


def _renamed(a: list[Tensor], b: list[Tensor], names: Mapping[str, str]) -> dict[Tensor, Tensor]:
    """Each of `a` as the second run would call it. The first rule that names it counts."""
    renamed: dict[Tensor, Tensor] = {}
    for old, new in names.items():
        rename = _renamer(old, new)
        found = {tensor: name for tensor in a if (name := rename(tensor)) is not None}
        if not found:
            remedy = suggest(old, {tensor.name for tensor in a})
            if any(rename(tensor) is not None for tensor in b):
                remedy = f"; it is a name in B, so write {new}={old}"
            raise ConfigError(f"cannot map {old!r}: it matches no name in A{remedy}")
        for tensor, name in found.items():
            renamed.setdefault(tensor, tensor._replace(name=name))
    return {tensor: renamed.get(tensor, tensor) for tensor in a}


def _labels(tensors: list[Tensor]) -> dict[Tensor, str]:
    stages = defaultdict(set)
    for tensor in tensors:
        stages[tensor[:3]].add(tensor.first_rank)
    return {t: f"{t.name}@{t.first_rank}" if len(stages[t[:3]]) > 1 else t.name for t in tensors}


def _by_name(tensors: Mapping[Tensor, Tensor]) -> dict[tuple, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in sorted(tensors, key=lambda tensor: tensor.first_rank):
        name = tensors[tensor].name
        groups[tensor.kind, name, tensor.slot].append(tensor)
    return groups


def match_names(
    a: list[Tensor], b: list[Tensor], names: Mapping[str, str], exclude: Iterable[Pattern] = ()
) -> Matching:
    """Pair tensors by kind, name and slot. A name in several stages pairs them in their order."""
    renamed, labels_a, labels_b = _renamed(a, b, names), _labels(a), _labels(b)
    left_out: set[str] = set()
    for pattern in exclude:
        every = {tensor.name for tensor in (*a, *b)}
        if not (covered := set(filter(pattern.covers, every))):
            raise ConfigError(
                f"exclude {pattern.text!r} matches no name{suggest(pattern.text, every)}"
            )
        left_out |= covered
    left_out_b = left_out | {renamed[tensor].name for tensor in a if tensor.name in left_out}
    kinds = {tensor.kind for tensor in a} & {tensor.kind for tensor in b}
    ours = {t: n for t, n in renamed.items() if t.name not in left_out and n.name not in left_out}
    theirs = {tensor: tensor for tensor in b if tensor.name not in left_out_b}
    groups, pairs = _by_name(theirs), []
    for key, stages in _by_name(ours).items():
        if len(stages) == len(groups.get(key, ())):
            pairs += [Pair(labels_a[x], x, y) for x, y in zip(stages, groups[key], strict=True)]
    paired_a, paired_b = {pair.a for pair in pairs}, {pair.b for pair in pairs}
    return Matching(
        pairs,
        {t: labels_a[t] for t in ours if t.kind in kinds and t not in paired_a},
        {t: labels_b[t] for t in theirs if t.kind in kinds and t not in paired_b},
    )
