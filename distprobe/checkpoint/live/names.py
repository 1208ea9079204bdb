"""Maps the tensors in a checkpoint's files to the tensors that the ranks held.

Names are mapped in groups: one rule, "drop this prefix and add that one", for a whole state dict.
Fingerprints are used only to choose among rules. A damaged tensor is therefore mapped by the same
rule as the sound ones beside it. A rule that could belong to another model is used only if enough
fingerprints match.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from distprobe.checkpoint.live.held import LiveTensor
from distprobe.checkpoint.manifest.records import TensorRecord
from distprobe.checkpoint.read.pieces import without_rank_number
from distprobe.checkpoint.read.roles import (
    is_generic_prefix,
    is_standard_file,
    is_state_file,
    is_state_key,
    is_weight_average,
    prefixes,
)
from distprobe.format.names import unwrapped

# A suffix that more live names than this share, such as `weight`, is too common to match on.
_MAX_SHARED_SUFFIX = 64
# PEFT saves one adapter at a time, and drops its name.
_ADAPTER = re.compile(r"(?<=\.)(lora_\w+|ia3_l|modules_to_save)\.(?!weight$|bias$)([^.]+)")


@dataclass(frozen=True)
class _PrefixRule:
    part: str
    drop: str
    add: str
    adapter: str
    in_state_file: bool

    @property
    def named(self) -> bool:
        """Whether the file, or the key in it, is called after the live model or adapter."""
        words = set(re.split(r"[./]", f"{self.part}/{self.drop}"))
        wanted = {word for word in self.add.split(".") if not is_generic_prefix(word)}
        if self.adapter not in ("", "default"):
            return self.adapter in words
        return bool(wanted) and wanted <= words and not any(word.isdigit() for word in wanted)

    @property
    def generic(self) -> bool:
        return (
            is_generic_prefix(self.drop)
            and is_generic_prefix(self.add)
            and self.adapter in ("", "default")
        )

    @property
    def state(self) -> bool:
        """True if the saved names say optimizer state or EMA, and the live names do not."""
        called = self.in_state_file or any(map(is_state_key, self.drop.split(".")))
        return called and not any(map(is_state_key, self.add.split(".")))


def _saved_names(name: str) -> list[tuple[str, str]]:
    """The ways in which a live name is saved, each with the adapter that it then belongs to."""
    if not (found := _ADAPTER.search(name)):
        return [(name, "")]
    before, after = name[: found.start()], name[found.end() :]
    if found[1] == "modules_to_save":
        saved = before + after.removeprefix(".")
    else:
        saved = before + found[1] + ("" if found[1] == "lora_magnitude_vector" else after)
    return [(name, ""), (saved, found[2])]


def _candidates(
    tensors: Sequence[TensorRecord], live: Mapping[str, list[LiveTensor]]
) -> dict[_PrefixRule, dict[int, str]]:
    """Every rule that maps some name, with the live name that it gives each tensor."""
    endings = defaultdict(list)
    for name in live:
        for spelling, adapter in _saved_names(name):
            for add in prefixes(spelling):
                endings[spelling[len(add) :]].append((add, adapter, name))
    for ending, names in endings.items():
        if len(names) > _MAX_SHARED_SUFFIX:
            endings[ending] = [entry for entry in names if is_generic_prefix(entry[0])]
    rules: dict[_PrefixRule, dict[int, str]] = defaultdict(dict)
    for number, tensor in enumerate(tensors):
        aside = is_weight_average(tensor.part) or (
            tensor.weight is None and is_state_file(tensor.part)
        )
        for saved in {unwrapped(tensor.name), tensor.name}:
            for drop in prefixes(saved):
                for add, adapter, name in endings.get(saved[len(drop) :], ()):
                    # Dropping a word only to add it again is part of a shorter rule.
                    if not drop or drop.split(".")[-2:] != add.split(".")[-2:]:
                        rules[_PrefixRule(tensor.part, drop, add, adapter, aside)][number] = name
    return rules


def _count_matches(
    pairs: Mapping[int, str], tensors: Sequence[TensorRecord], live: Mapping[str, list[LiveTensor]]
) -> tuple[int, int, int]:
    """How many pairs agree in shape, and of those how many agree and disagree in their bits."""
    fits = hits = misses = 0
    for number, name in pairs.items():
        tensor = tensors[number]
        held = [one for one in live[name] if tensor.piece or one.fits(tensor)]
        known = {f for one in held if one.dtype == tensor.dtype for f in one.fingerprints}
        fits += bool(held)
        # Any two fresh norm layers are equal, so a constant is no evidence.
        hits += tensor.fingerprint in known and tensor.min != tensor.max
        misses += bool(known) and tensor.fingerprint not in known and not tensor.piece
    return fits, hits, misses


def _is_copy(rule: _PrefixRule, other: _PrefixRule, supported: bool) -> bool:
    """Whether two files hold one model: in two formats, or as two ranks saved it."""
    if (rule.drop, rule.add, rule.adapter) != (other.drop, other.add, other.adapter):
        return False
    standard = is_standard_file(rule.part) and is_standard_file(other.part)
    return standard or (
        supported and without_rank_number(rule.part) == without_rank_number(other.part)
    )


def map_names(
    tensors: Sequence[TensorRecord], live: Mapping[str, list[LiveTensor]]
) -> dict[int, str]:
    """The live name of each tensor that has one, by the tensor's position."""
    rules = _candidates(tensors, live)
    n_weights = sum(tensor.weight is not None for tensor in tensors)

    def score(rule: _PrefixRule) -> tuple[int, ...]:
        fits, hits, misses = _count_matches(rules[rule], tensors, live)
        supported, standard = hits >= max(misses, 1), is_standard_file(rule.part)
        return not rule.state, fits, rule.named, supported, rule.generic, standard, hits

    mapped: dict[int, str] = {}
    claims: Counter[str] = Counter()
    owners: dict[str, _PrefixRule] = {}
    doubtful: set[int] = set()
    merits = {rule: score(rule) for rule in rules}
    order = sorted(rules, key=lambda rule: (len(rule.drop + rule.add), *vars(rule).values()))
    for _, group in groupby(sorted(order, key=merits.__getitem__, reverse=True), merits.get):
        equals = list(group)
        for rule in equals:
            pairs = {n: name for n, name in rules[rule].items() if n not in mapped}
            fits, hits, misses = _count_matches(pairs, tensors, live)
            supported = hits >= max(misses, 1)
            # A live tensor is saved once for each stage that holds its name.
            taken = {
                number
                for number, name in pairs.items()
                if claims[name] >= sum(not one.cast for one in live[name])
                and not _is_copy(rule, owners[name], supported)
            }
            if not fits or 2 * fits < len(pairs) or 2 * len(taken) > len(pairs):
                continue
            if rule.state and (misses or not hits):
                continue
            if not supported:
                alone = 2 * len(pairs) > n_weights and any(
                    map(is_generic_prefix, (rule.drop, rule.add))
                )
                if not (rule.generic or rule.named or alone) or doubtful.intersection(pairs):
                    continue
                if any(_conflict(rule, other, rules) for other in equals):
                    doubtful.update(pairs)
                    continue
            for number in pairs.keys() - taken:
                mapped[number] = pairs[number]
                claims[pairs[number]] += 1
                owners.setdefault(pairs[number], rule)
    return mapped


def _conflict(
    rule: _PrefixRule, other: _PrefixRule, rules: Mapping[_PrefixRule, dict[int, str]]
) -> bool:
    """Whether two rules cannot both be right."""
    ours, theirs = rules[rule], rules[other]
    if ours == theirs or _is_copy(rule, other, supported=False):
        return False
    return bool(ours.keys() & theirs.keys() or set(ours.values()) & set(theirs.values()))
