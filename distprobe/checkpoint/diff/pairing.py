"""Matches the tensors of two checkpoints by name, across prefixes and tied weights."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product

from distprobe.checkpoint.manifest.records import TensorRecord
from distprobe.checkpoint.read.roles import is_generic_prefix, is_token_table, prefixes
from distprobe.format.names import unwrapped
from distprobe.format.wording import count, some

_Named = dict[str, TensorRecord]
_HEADS = ("lm_head", "head", "output", "embed_out", "decoder")


@dataclass
class Pairing:
    pairs: dict[str, tuple[TensorRecord, TensorRecord]] = field(default_factory=dict)
    only_a: list[str] = field(default_factory=list)
    only_b: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _by_name(named: list[tuple[str, TensorRecord]], qualified: bool) -> _Named | None:
    """Index tensors by name, keeping one of equal copies. None if two that differ share a name."""
    found: _Named = {}
    for name, tensor in named:
        name = f"{tensor.part}:{name}" if qualified else name
        while found.setdefault(name, tensor).content != tensor.content:
            if not qualified:
                return None
            name += "'"
    return found


def _index_by_name(*sides: list[tuple[str, TensorRecord]]) -> tuple[_Named, _Named]:
    """Both sides by name, with each tensor's file before it if names alone are ambiguous."""
    a, b = (_by_name(side, qualified=False) for side in sides)
    if a is None or b is None:
        a, b = (_by_name(side, qualified=True) for side in sides)
    return a or {}, b or {}


def _common_prefixes(names: _Named) -> list[str]:
    counts = Counter(prefix for name in names for prefix in prefixes(name))
    return [prefix for prefix, number in counts.items() if 4 * number > len(names) or not prefix]


def _without(prefix: str, names: _Named) -> _Named:
    stripped = {name.removeprefix(prefix): tensor for name, tensor in names.items()}
    return stripped if len(stripped) == len(names) else names


def _aligned(a: _Named, b: _Named, notes: list[str]) -> tuple[_Named, _Named]:
    """Both sides without a prefix that only one has: Lightning's `model.`, say."""
    if 2 * len(a.keys() & b.keys()) > min(len(a), len(b)) or not (a and b):
        return a, b
    options = [
        pair
        for pair in product(_common_prefixes(a), _common_prefixes(b))
        if any(map(is_generic_prefix, pair))
    ]

    def score(pair: tuple[str, str]) -> tuple[int, int, int]:
        x, y = _without(pair[0], a), _without(pair[1], b)
        fitting = [name for name in x.keys() & y.keys() if x[name].shape == y[name].shape]
        equal = sum(x[name].content == y[name].content for name in fitting)
        return len(fitting), equal, -len("".join(pair))

    best = max(options, key=score)
    notes += [
        f"the prefix {prefix!r} of {side}'s names was set aside"
        for side, prefix in zip("AB", best, strict=True)
        if prefix
    ]
    return _without(best[0], a), _without(best[1], b)


def _is_embedding_or_head(name: str) -> bool:
    return is_token_table(name) or name.removesuffix(".weight").rpartition(".")[2] in _HEADS


def _ties(own: _Named, other: _Named) -> dict[str, str]:
    """Map each name that only `own` has, and that is tied to a name both have, to that name.

    Some formats keep one name of a tied weight and some keep all, as views or as copies.
    """

    def storage(tensor: TensorRecord) -> tuple[str, str]:
        return tensor.part, tensor.tied_to or tensor.name

    shared = [name for name in own if name in other]
    views = {storage(own[name]): name for name in shared}
    copies = {
        own[name].content: name
        for name in shared
        if _is_embedding_or_head(name)
        and len(own[name].shape) == 2
        and own[name].min != own[name].max
    }
    ties = {}
    for name in own.keys() - other.keys():
        copied = copies.get(own[name].content) if _is_embedding_or_head(name) else None
        if twin := views.get(storage(own[name])) or copied:
            ties[name] = twin
    return ties


def _state(tensors: Sequence[TensorRecord]) -> list[tuple[str, TensorRecord]]:
    """The tensors of training state. In a file without weights, each is named `file:name`."""
    with_weights = {tensor.part for tensor in tensors if tensor.weight is not None}
    alone = len({tensor.part for tensor in tensors}) == 1
    return [
        (unwrapped(t.name) if alone or t.part in with_weights else f"{t.part}:{t.name}", t)
        for t in tensors
        if t.weight is None
    ]


def pair_tensors(a: Sequence[TensorRecord], b: Sequence[TensorRecord]) -> Pairing:
    """Pair all weights by name, and training state too if the two sides share any of its names."""
    result = Pairing()
    x, y = _index_by_name(
        *([(t.weight, t) for t in side if t.weight is not None] for side in (a, b))
    )
    x, y = _aligned(x, y, result.notes)
    for side, own, other in (("A", x, y), ("B", y, x)):
        for name, twin in sorted(_ties(own, other).items()):
            result.notes.append(f"only {side} has the name {name}, for the same tensor as {twin}")
            del own[name]
    state_x, state_y = _index_by_name(_state(a), _state(b))
    if state_x.keys() & state_y.keys() or not (x and y):
        taken = x.keys() | y.keys()
        for own, state in ((x, state_x), (y, state_y)):
            own |= {f"state:{name}" if name in taken else name: t for name, t in state.items()}
    else:
        result.notes += [
            f"not compared, being training state that only {side} has: "
            f"{count(len(state), 'tensor')} ({some(sorted(state), 2)})"
            for side, state in (("A", state_x), ("B", state_y))
            if state
        ]
    result.pairs = {name: (x[name], y[name]) for name in sorted(x.keys() & y.keys())}
    result.only_a, result.only_b = sorted(x.keys() - y.keys()), sorted(y.keys() - x.keys())
    return result
