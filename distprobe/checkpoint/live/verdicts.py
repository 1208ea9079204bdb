"""Decides of each saved tensor whose it is, of which step, and whether that is an error."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from distprobe.checkpoint.live.content import ContentMatcher, FingerprintAt, Pair, same_norm
from distprobe.checkpoint.live.held import BEFORE_TRAINING, Live, LiveTensor
from distprobe.checkpoint.live.names import map_names
from distprobe.checkpoint.manifest.records import TensorRecord
from distprobe.checkpoint.read.roles import is_state_key, is_weight_average
from distprobe.format.wording import weights_of_step

_NOT_RECORDED = "not every piece was recorded; call probe.checkpoint on every rank"
_UNKNOWN_COPY = (
    "it is a copy with other values than the ranks held: an average, or the weights of a step "
    "that was not recorded"
)


@dataclass(frozen=True)
class Verdict:
    """The columns of checkpoints.parquet that say how a tensor compares."""

    matches_live: bool | None = None
    unmatched: str | None = None
    is_weight: bool = True
    live_name: str | None = None
    model: str | None = None
    weights_step: int | None = None


def _why_not_comparable(tensor: TensorRecord, held: list[LiveTensor], copies: int) -> str | None:
    """`held` are the live tensors that map to `tensor`, whose name is in `copies` files."""
    fitting = [one for one in held if one.fits(tensor)]
    same = [one for one in fitting if one.dtype == tensor.dtype]
    if tensor.piece:
        return "the file holds one rank's piece of the tensor"
    if any(tensor.fingerprint in one.every_fingerprint for one in same):
        return None
    if all(one.dtype != tensor.dtype for one in fitting or held):
        return f"the file holds {tensor.dtype} and the ranks held {(fitting or held)[0].dtype}"
    if not all(one.fingerprints for one in same or held):
        return _NOT_RECORDED
    if fitting:
        return None
    if copies > 1 or len(held) > 1 or held[0].layout != "global":
        return "the file or the ranks hold a piece whose place in the tensor is not known"
    if tensor.numel == held[0].numel and same_norm([tensor.l2], [held[0].l2]):
        return "it has the live tensor's norm in another shape, as after a transposition"
    if held[0].copied is not None and tensor.numel != held[0].numel:
        return "it has another size than the live tensor, as a shard or a resized copy has"
    return None


def _matches(pair: Pair, step: int | None) -> bool:
    return any(pair.fingerprint in one.at(step) for one in pair.held)


def _is_known(pair: Pair, step: int) -> bool:
    return any(one.at(step) for one in pair.held)


def _judge(pairs: Sequence[Pair]) -> Iterator[tuple[Pair, Verdict]]:
    """The verdicts on one model's tensors in one file, or in one set of shards."""
    steps = sorted({step for pair in pairs for one in pair.held for step in one.earlier})
    differing = [pair for pair in pairs if not _matches(pair, None)]
    reported = any(one.copied is None for pair in pairs for one in pair.held)

    def is_parameter(pair: Pair) -> bool:
        # Buffers change between updates too, and the first snapshot leaves them out.
        return bool(steps) and _is_known(pair, steps[0])

    def is_of(step: int) -> bool:
        known = (pair for pair in pairs if is_parameter(pair) and _is_known(pair, step))
        return any(_matches(p, step) for p in differing) and all(_matches(p, step) for p in known)

    # The earlier step, if there is one, that the whole file is of.
    whole = next(filter(is_of, steps), None)
    trained = [p for p in pairs if is_parameter(p) and len(p.held[0].every_fingerprint) > 1]
    dated = [pair for pair in trained if any(_matches(pair, step) for step in (None, *steps))]
    # An average or an unrecorded step does not have most trained tensors at values that we know.
    mixed = whole is None and 2 * len(dated) > len(trained)
    for pair in pairs:
        one = next((one for one in pair.held if pair.fingerprint in one.fingerprints), pair.held[0])
        verdict = Verdict(live_name=one.name, model=one.model)
        own = [step for step in steps if _matches(pair, step)]
        if _matches(pair, None):
            step = whole if whole in own else one.step
            yield pair, replace(verdict, matches_live=True, weights_step=step)
            continue
        verdict = replace(verdict, weights_step=whole if whole in own else min(own, default=None))
        # The save was given the live tensor itself, or a copy that the rest of the file dates.
        owed = not one.copied or (mixed and is_parameter(pair))
        if not reported and whole in own and whole != BEFORE_TRAINING:
            yield pair, replace(verdict, unmatched=f"it is a copy of the weights of step {whole}")
        elif reported or whole in own or (owed and (own or one.fingerprints)):
            yield pair, replace(verdict, matches_live=False)
        else:
            yield pair, replace(verdict, unmatched=_UNKNOWN_COPY, weights_step=None)


def _looks_like_state(tensor: TensorRecord) -> bool:
    return is_weight_average(tensor.part) or is_state_key(tensor.name.partition(".")[0])


def _is_called(tensor: TensorRecord, name: str) -> bool:
    """Whether the tensor has a live name, but for a prefix on either side."""
    saved, live = f".{tensor.weight}", f".{name}"
    return tensor.weight is not None and (saved.endswith(live) or live.endswith(saved))


def _unpaired(
    tensor: TensorRecord, equal: Sequence[tuple[LiveTensor, int]], absent: Iterable[str]
) -> Verdict:
    """`equal` are the live tensors that had its values, each with the step, the latest last."""
    if not tensor.numel:
        # ZeRO 3 saves these in place of the parameters.
        is_weight = any(_is_called(tensor, name) for name in absent)
        return Verdict(unmatched="it is an empty placeholder for the weight", is_weight=is_weight)
    # A second copy of a weight is named and dated, and is neither a match nor an error.
    named = [(one, step) for one, step in equal if _is_called(tensor, one.name)]
    if found := named or (equal if tensor.min != tensor.max else []):
        one, step = found[-1]
        reason = f"it is a further copy of one of {weights_of_step(step)}"
        return Verdict(None, reason, tensor.weight is not None, one.name, one.model, step)
    # Counters, losses and index tables often lie beside the weights.
    is_weight = tensor.weight is not None and tensor.numel > 1 and tensor.dtype != "int64"
    return Verdict(unmatched="no live name maps to this tensor", is_weight=is_weight)


def judge_tensors(
    tensors: Sequence[TensorRecord], live: Live, fingerprint_at: FingerprintAt
) -> tuple[list[Verdict], set[str]]:
    """A verdict for each tensor, and the names of the live tensors that were found.

    `live` has tied weights under each of their names.
    """
    mapped = {
        number: name
        for number, name in map_names(tensors, live).items()
        if tensors[number].numel or not live[name][0].numel
    }
    files = defaultdict(set)
    for tensor in tensors:
        files[tensor.name].add(tensor.file)
    verdicts: dict[int, Verdict] = {}
    pairs = []
    for number, name in mapped.items():
        tensor, held = tensors[number], live[name]
        if reason := _why_not_comparable(tensor, held, len(files[tensor.name])):
            verdicts[number] = Verdict(None, reason, True, held[0].name, held[0].model)
        else:
            same = [one for one in held if one.fits(tensor) and one.dtype == tensor.dtype]
            pairs.append(Pair((number,), same or held, tensor.fingerprint if same else None))
    found = {live[name][0].name for name in mapped.values()}
    everything = [one for name, held in live.items() for one in held if one.name == name]
    left = defaultdict(list)
    for number, tensor in enumerate(tensors):
        if number not in mapped and tensor.weight is not None:
            if tensor.numel and not (tensor.piece or _looks_like_state(tensor)):
                left[tensor.part].append(number)
    for part, numbers in left.items():
        absent = [one for one in everything if one.name not in found]
        matched = ContentMatcher(tensors, numbers, absent, fingerprint_at).match()
        # Norms alone say nothing of a file unless the rest of it is known to be that model's.
        models = {
            pair.held[0].model
            for pair in (*pairs, *matched)
            if tensors[pair.numbers[0]].part == part and pair.fingerprint is not None
        }
        matched = [pair for pair in matched if pair.held[0].model in models]
        found |= {one.name for pair in matched for one in pair.held}
        pairs += matched
    groups = defaultdict(list)
    for pair in pairs:
        groups[pair.held[0].model, tensors[pair.numbers[0]].part].append(pair)
    for group in groups.values():
        for pair, verdict in _judge(group):
            verdicts |= dict.fromkeys(pair.numbers, verdict)
    known = defaultdict(list)
    for one in everything:
        for step, fingerprints in (*one.earlier.items(), (one.step, one.fingerprints)):
            for fingerprint in fingerprints:
                known[one.dtype, fingerprint].append((one, step))
    lacking = {one.name for one in everything} - found
    return [
        verdicts.get(number) or _unpaired(tensor, known[tensor.dtype, tensor.fingerprint], lacking)
        for number, tensor in enumerate(tensors)
    ], found
