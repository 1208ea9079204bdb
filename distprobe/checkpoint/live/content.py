"""Pairs the tensors that no name maps with the live tensors that were not found, by their content.

A library may rename a weight as it saves it, or cut a fused one apart, as transformers does with
Mixtral's experts.
"""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, permutations

from distprobe.checkpoint.live.held import LiveTensor
from distprobe.checkpoint.manifest.records import TensorRecord

# The most tensors that are taken to be fused side by side, such as a query, a key and a value.
MAX_FUSED = 3
# Each try of an order reads the tensors again.
MAX_TRIES = 24
_MAX_FAMILIES = 16
# Norms are summed in float64, in different orders.
_SAME_NORM = 1e-6
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")

# Gives the fingerprint of the tensor at a position, if its first element had the given index.
FingerprintAt = Callable[[int, int], int]


@dataclass(frozen=True)
class Pair:
    """Tensors of the file, by position, that together stand for one live tensor."""

    numbers: tuple[int, ...]
    held: Sequence[LiveTensor]
    # None if only their norm is known, and it shows that they are not the live values.
    fingerprint: str | None


@dataclass(frozen=True)
class _Recipe:
    """An order in which to join tensors: the names, without indices, of those side by side."""

    families: tuple[str, ...]
    # Whether each expert's tensors follow each other, and not each family's.
    interleaved: bool


def _indices(name: str) -> tuple[int, ...]:
    return tuple(map(int, _INDEX.findall(name)))


def _family(name: str) -> str:
    return _INDEX.sub("*", name)


def same_norm(a: Sequence[float | None], b: Sequence[float | None]) -> bool | None:
    """Whether two sets of tensors have one norm, as they do if they hold the same values."""
    norms = [math.hypot(*(math.nan if x is None else x for x in side)) for side in (a, b)]
    return math.isclose(*norms, rel_tol=_SAME_NORM) if all(map(math.isfinite, norms)) else None


class ContentMatcher:
    """Takes tensors out of `left` and `absent` as it pairs them."""

    def __init__(
        self,
        tensors: Sequence[TensorRecord],
        left: Sequence[int],
        absent: Sequence[LiveTensor],
        fingerprint_at: FingerprintAt,
    ) -> None:
        self._tensors, self._fingerprint_at = tensors, fingerprint_at
        self._left = dict.fromkeys(left)
        self._absent = {id(one): one for one in absent if one.every_fingerprint}
        self._pairs: list[Pair] = []
        # For each family of live tensors, the order that has given one of them.
        self._proven: dict[str, _Recipe] = {}
        self._by_layer: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for number in sorted(left, key=lambda number: _indices(tensors[number].name)):
            indices = _indices(tensors[number].name)
            for layer in {indices, indices[:-1]}:
                self._by_layer[layer].append(number)

    def match(self) -> list[Pair]:
        self._match_renamed()
        for one in list(self._absent.values()):
            self._match_fused(one)
        # A damaged tensor is joined in the order that holds for the other layers.
        for one in list(self._absent.values()):
            if (recipe := self._proven.get(_family(one.name))) and (
                numbers := self._arrange(one, recipe)
            ):
                self._take(numbers, one, self._joined(numbers))
        self._match_remainders()
        return self._pairs

    def _take(self, numbers: Sequence[int], one: LiveTensor, fingerprint: str) -> None:
        self._pairs.append(Pair(tuple(numbers), [one], fingerprint))
        del self._absent[id(one)]
        for number in numbers:
            del self._left[number]

    def _match_renamed(self) -> None:
        by_content = defaultdict(list)
        for one in self._absent.values():
            for fingerprint in one.every_fingerprint:
                by_content[one.dtype, fingerprint].append(one)
        for number in list(self._left):
            tensor = self._tensors[number]
            equal = [
                one
                for one in by_content[tensor.dtype, tensor.fingerprint]
                if id(one) in self._absent
            ]
            own_layer = [one for one in equal if _indices(one.name) == _indices(tensor.name)]
            # Any two fresh norm layers are equal, so a constant needs its layer's index too.
            for one in (own_layer or (equal if tensor.min != tensor.max else []))[:1]:
                self._take([number], one, tensor.fingerprint)
                if own_layer and tensor.min != tensor.max:
                    self._proven[_family(one.name)] = _Recipe((_family(tensor.name),), True)

    def _families(self, one: LiveTensor) -> dict[str, list[int]]:
        """The unpaired tensors of `one`'s layer and dtype, in the order of their indices."""
        families = defaultdict(list)
        for number in self._by_layer.get(_indices(one.name), ()):
            if number in self._left and self._tensors[number].dtype == one.dtype:
                families[_family(self._tensors[number].name)].append(number)
        return families

    def _arrange(self, one: LiveTensor, recipe: _Recipe) -> list[int]:
        """The tensors in the recipe's order, or none if they do not add up to `one`'s size."""
        families = self._families(one)
        members = [families[family] for family in recipe.families]
        if len(set(map(len, members))) != 1:
            return []
        runs = zip(*members, strict=True) if recipe.interleaved else members
        numbers = [number for run in runs for number in run]
        return numbers if sum(self._tensors[n].numel for n in numbers) == one.numel else []

    def _arrangements(self, one: LiveTensor) -> Iterator[tuple[_Recipe, list[int]]]:
        if proven := self._proven.get(_family(one.name)):
            yield proven, self._arrange(one, proven)
            return
        families = self._families(one)
        sizes = {f: sum(self._tensors[n].numel for n in families[f]) for f in sorted(families)}
        fitting = [family for family, size in sizes.items() if size <= one.numel][:_MAX_FAMILIES]
        for count in range(1, MAX_FUSED + 1):
            for order in permutations(fitting, count):
                if sum(map(sizes.__getitem__, order)) == one.numel:
                    stacked = count > 1 and len(families[order[0]]) > 1
                    for interleaved in (True, False) if stacked else (True,):
                        recipe = _Recipe(order, interleaved)
                        yield recipe, self._arrange(one, recipe)

    def _joined(self, numbers: Sequence[int]) -> str:
        total = start = 0
        for number in numbers:
            tensor = self._tensors[number]
            total += self._fingerprint_at(number, start) if start else int(tensor.fingerprint, 16)
            start += tensor.numel
        return f"{total % 2**64:016x}"

    def _match_fused(self, one: LiveTensor) -> None:
        def unlikely(found: tuple[_Recipe, list[int]]) -> bool:
            return not same_norm([self._tensors[number].l2 for number in found[1]], [one.l2])

        for recipe, numbers in islice(sorted(self._arrangements(one), key=unlikely), MAX_TRIES):
            if len(numbers) > 1 and (fingerprint := self._joined(numbers)) in one.every_fingerprint:
                self._take(numbers, one, fingerprint)
                if any(self._tensors[n].min != self._tensors[n].max for n in numbers):
                    self._proven[_family(one.name)] = recipe
                return

    def _match_remainders(self) -> None:
        """If what is left of a layer has the size of what it lacks, their norms must agree too."""
        layers = defaultdict(list)
        for one in self._absent.values():
            layers[_indices(one.name), one.dtype].append(one)
        for held in layers.values():
            numbers = [n for members in self._families(held[0]).values() for n in members]
            tensors = [self._tensors[number] for number in numbers]
            if sum(tensor.numel for tensor in tensors) == sum(one.numel for one in held):
                if same_norm([t.l2 for t in tensors], [one.l2 for one in held]) is False:
                    self._pairs.append(Pair(tuple(numbers), held, None))
                    for number in numbers:
                        del self._left[number]
