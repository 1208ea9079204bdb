"""The experiments: each changes part of a batch, and measures how far some predictions move.

They only measure. The rules in analysis/diagnose/flow decide what is a fault.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from distprobe.probe.preflight.roles import (
    Causal,
    by_sample,
    find_documents,
    find_padding,
    find_pair_mask,
    is_label,
)
from distprobe.probe.preflight.sandbox import Output, Rerun, Sandbox
from distprobe.probe.rerun.float64 import CannotCheck

# A smaller change, as a share of the output's size, may be rounding.
_NOISE = 1e-4
# Operators that couple samples or positions on purpose, by what they stand for.
_ON_PURPOSE = {
    "batch statistics": r"batch_norm",
    "routing": r"^(topk|argmax|sort|argsort|multinomial|bincount|histc)$",
    "shuffling": r"^randperm$",
    "quantisation": r"^(round|_scaled_mm|fake_quantize.*|_fused_moving_avg_obs_fq_helper)$",
    "a graph": r"^(scatter_add_?|scatter_reduce_?|index_add_?|_sparse.*)$",
}
_NAMED_SO = r"Batch|BN|MiniB|Minib|Mixup|MoE|Moe|Router|Expert|Quantiz|Sinkhorn|Graph|GCN|GAT"
_METADATA = re.compile(r"(?i)(^|[._])(idx|index|indices|id|uid|step|epoch)$|len|weight|cache|past")
_ENCODING = re.compile(r"(?i)(^|[._])(w?pe|pos|position\w*|rotary\w*|rope|alibi)([._]|$)")
Watch = Callable[[Output], Tensor | None]


@dataclass(frozen=True)
class Result:
    """`change` is how far the watched predictions moved, as a share of their size."""

    check: str
    change: float
    # The first module whose output shows it, or else the model.
    at: Output
    facts: dict[str, Any] = field(default_factory=dict)


def _moved(before: Output, after: Output, watch: Watch) -> float | None:
    """The largest change at a watched position, or None if this output has no such positions."""
    if before.shape != after.shape or (watched := watch(before)) is None or not watched.any():
        return None
    old, new = before.values[watched].double(), after.values[watched].double()
    # Logits hold -inf for tokens that are ruled out.
    finite = old.isfinite() & new.isfinite() & (old.abs() < 1e30)
    old, new = old.where(finite, 0), new.where(finite, 0)
    size = old.square().mean().sqrt()
    return float((new - old).square().mean(-1).sqrt().max() / size) if size > 0 else 0.0


def _pairs(before: Rerun, after: Rerun) -> Iterator[tuple[Output, Output]]:
    for old, new in zip(before.inner, after.inner, strict=False):
        if (old.module, old.slot) != (new.module, new.slot):
            break
        yield old, new
    yield from zip(before.returned, after.returned, strict=False)


def _origin(
    before: Rerun, after: Rerun, watch: Watch, noise: float
) -> tuple[Output, Output, float] | None:
    """The module whose own code moves the watched positions, the first output that shows it, and
    how far that output moves."""
    first: tuple[Output, float] | None = None
    depth = math.inf
    for old, new in _pairs(before, after):
        if first is None and (moved := _moved(old, new, watch)) and moved > noise:
            first = old, moved
        if first is not None and old.depth < depth:
            # If its argument had moved already, the cause lies in a module that encloses it.
            given = old.given and new.given and _moved(old.given, new.given, watch)
            if not (old.depth and given and given > noise):
                return old, *first
            depth = old.depth
    return None


def _attends(output: Output) -> bool:
    return any(re.search("softmax|attention", name) for name in output.operators)


def _has_attention(output: Output) -> bool:
    """A softmax alone may be a router's or a classifier's."""
    fused = any(re.search("attention|_safe_softmax", name) for name in output.operators)
    named = re.search("(?i)att(n|ention)", output.module + output.module_type)
    return fused or (_attends(output) and named is not None)


def _purpose(output: Output) -> str | None:
    for purpose, pattern in _ON_PURPOSE.items():
        if any(re.search(pattern, name) for name in output.operators):
            return purpose
    return "its kind of layer" if re.search(_NAMED_SO, output.module_type) else None


def _positions(watched: Tensor, time_first: bool, pooled: bool, output: Output) -> Tensor | None:
    """`watched`, which goes by sample and position, laid out as the first two axes of `output`."""
    (n, length), shape = watched.shape, output.shape
    lengths = (length, length - 1)
    for flipped in (time_first, not time_first) if len(shape) > 1 else ():
        samples, positions = shape[:2][:: -1 if flipped else 1]
        if samples == n and positions in lengths:
            return watched[:, :positions].T if flipped else watched[:, :positions]
    if len(shape) == 2 and shape[0] in (n * length, n * (length - 1)):
        cut = watched[:, : shape[0] // n]
        return (cut.T if time_first else cut).reshape(-1, 1).expand(shape)
    if pooled and len(shape) in (1, 2) and shape[0] == n:
        return watched.any(1, keepdim=True).expand(output.values.shape[:2])
    return None


class Experiments:
    """The checks of one call, which change its input `slot` unless they say otherwise."""

    def __init__(self, sandbox: Sandbox, slot: str, causal: Causal | None) -> None:
        self._sandbox, self._inputs, self._causal = sandbox, sandbox.inputs, causal
        self._random = torch.Generator().manual_seed(0)
        self._slot, self._axis = slot, causal.axis if causal else 1
        # The main input on the CPU, by sample and position.
        self._data = by_sample(self._inputs[slot].cpu(), self._axis)
        self._is_text = self._data.dim() == 2 and not self._data.is_floating_point()
        self._base = sandbox.run({})
        if not self._base.returned:
            raise CannotCheck("it returns no floating-point tensor")
        self._prediction = self._find_prediction()
        again = sandbox.run({})
        moved = [_moved(*pair, _everything) for pair in _pairs(self._base, again)]
        if len(again.inner) != len(self._base.inner):
            raise CannotCheck("two reruns on the same batch call different modules")
        self._noise = max(_NOISE, *(10 * change for change in moved if change is not None))
        if self._noise > 0.1:
            raise CannotCheck("two reruns on the same batch give different results")

    def checks(self) -> dict[str, Callable[[], Iterator[Result]]]:
        return {
            "samples": self._samples,
            "future": self._future,
            "documents": self._documents,
            "mask": self._pair_mask,
            "padding": self._padding,
            "pooling": self._pooling,
            "positions": self._order,
            "inputs": self._other_inputs,
        }

    def _find_prediction(self) -> int:
        """Its place among all outputs. If the model returns only a loss, it is the last before."""
        inner, returned = self._base.inner, self._base.returned
        shaped = [n for n, output in enumerate(returned) if output.values.numel() > 1]
        named = [n for n in shaped if returned[n].slot.endswith("logits")]
        if shaped:
            return (named or shaped)[0] - len(returned)
        last = [n for n, output in enumerate(inner) if len(output.shape) > 1]
        return last[-1] if last else -1

    def _predicted(self, rerun: Rerun) -> Output:
        outputs = rerun.returned if self._prediction < 0 else rerun.inner
        if self._prediction >= 0 and len(outputs) != len(self._base.inner):
            raise CannotCheck("it returns only a loss, and calls other modules on another batch")
        return outputs[self._prediction]

    @cached_property
    def _padded(self) -> tuple[str | None, Tensor] | None:
        if self._data.dim() > 3:
            return None
        return find_padding(self._inputs, self._slot, self._data)

    @property
    def _has_known_axes(self) -> bool:
        """Whether it is certain which axis is that of the samples."""
        if self._causal is not None or self._slot.endswith("input_ids"):
            return True
        # The padding of samples that are sorted by length is at the end of both axes.
        return self._padded is not None and not _is_staircase(self._padded[1])

    @property
    def _real(self) -> Tensor:
        every = torch.ones(self._data.shape[:2], dtype=torch.bool, device="cpu")
        return every if self._padded is None else ~self._padded[1]

    def _with(self, data: Tensor) -> dict[str, Tensor]:
        changed = self._inputs[self._slot].clone()
        by_sample(changed, self._axis).copy_(data)
        return {self._slot: changed}

    def _changed_at(self, where: Tensor) -> dict[str, Tensor]:
        """The main input with other values at these positions. Ids are drawn from the batch."""
        data = self._data.clone()
        if data.is_floating_point():
            noise = torch.randn(data.shape, generator=self._random, device="cpu")
            spread = data.float().nan_to_num(0, 0, 0).std().clamp(min=1e-3)
            data[where] += (spread * noise).to(data.dtype)[where]
            return self._with(data)
        # Long runs of one id are padding or an image's placeholders, which the model counts.
        runs = (data == data.roll(1, 1)) & (data == data.roll(2, 1)) & (data == data.roll(3, 1))
        ids, counts = data[runs].unique(return_counts=True)
        special = ids[2 * counts > (data[..., None] == ids).flatten(0, -2).sum(0)]
        free = ~torch.isin(data, special)
        free[~self._real] = False
        if len(pool := data[free].unique()) < 2:
            raise CannotCheck(f"its {self._slot} holds too few different values")
        shift = torch.randint(1, len(pool), data.shape, generator=self._random, device="cpu")
        others = pool[(torch.searchsorted(pool, data.contiguous()) + shift) % len(pool)]
        data[where] = others.where(free, data)[where]
        return self._with(data)

    def _watching(self, watched: Tensor, pooled: bool = False) -> Watch:
        return partial(_positions, watched, self._axis == 0, pooled)

    def _leak(
        self, check: str, after: Rerun, watch: Watch, last: Watch | None = None, **facts: Any
    ) -> Result:
        """How far the watched predictions moved, and the module in which that began."""
        predicted = self._predicted(self._base)
        if (change := _moved(predicted, self._predicted(after), last or watch)) is None:
            raise CannotCheck(f"its output of shape {list(predicted.shape)} has no such positions")
        origin = _origin(self._base, after, watch, self._noise / 10) if change else None
        at, shown, first = origin or (self._base.returned[0], predicted, change)
        # A kernel may add up in another order when other rows change.
        rounding = max(self._noise, 2 * torch.finfo(shown.dtype).eps)
        facts |= {"input": self._slot, "leaks": first > rounding and change > self._noise / 10}
        if facts["leaks"]:
            facts |= {"on_purpose": _purpose(at), "attention": _attends(at)}
            facts |= {"convolution": "convolution" in at.operators}
            facts |= {"is_model": not at.depth, "shown_by": shown.module}
        return Result(check, change, at, facts)

    def _samples(self) -> Iterator[Result]:
        """Change one sample and watch the others, along each axis that may be that of samples."""
        data, shape = self._data, self._predicted(self._base).shape
        axes = [0]
        if self._causal is None:
            named = self._has_known_axes
            axes = [0, 1] if (self._is_text or data.dim() > 2) and not named else [0]
            # An output with positions keeps the samples' axis, and one without has it first.
            axes = [
                a for a in axes if data.shape[a] in (shape[a:][:1] if len(shape) > 2 else shape[:1])
            ]
            if shape[:2] == data.shape[:2] and (self._is_text or data.dim() > 2) and not named:
                axes = [0, 1]
        if not axes or any(data.shape[axis] < 2 for axis in axes):
            raise CannotCheck("it has one sample, or its output does not go by sample")
        results = []
        for axis in axes:
            where = torch.zeros(data.shape[:2], dtype=torch.bool, device="cpu")
            # The middle one, since a recurrence or a causal mask lets it reach only those after it.
            where.select(axis, (data.shape[axis] - 1) // 2).fill_(True)
            after = self._sandbox.run(self._changed_at(where))
            others = ~where.T if axis else ~where
            watch = partial(_positions, others, (self._axis == 0) != bool(axis), True)
            if not (self._causal or self._is_text or data.dim() == 3):
                watch = partial(_along, 0, others[:, 0])
            kept = axis if len(shape) > 2 or shape == data.shape[:2] else 0
            last = watch if self._causal else partial(_along, kept, others[:, 0])
            facts = {"causal": self._causal is not None, "shape": self._inputs[self._slot].shape}
            results.append(self._leak("samples", after, watch, last, **facts))
        result = min(results, key=lambda result: result.facts["leaks"])
        if result.facts["leaks"]:
            result.facts["on_purpose"] = result.facts["on_purpose"] or self._coupling(result, shape)
            modules = dict(self._sandbox.module.named_modules(prefix=self._sandbox.name))
            result.facts["batch_first"] = getattr(
                modules.get(result.at.module), "batch_first", None
            )
        yield result

    def _coupling(self, result: Result, shape: tuple[int, ...]) -> str | None:
        """Why the rows of this batch may be meant to see each other."""
        n, module = len(self._data), self._sandbox.module
        if result.facts["is_model"] and len(shape) == 2 and shape[1] % n == 0:
            return "a score for each pair of samples"
        if self._causal is None and self._data.is_floating_point():
            held = [*self._inputs.values(), *module.buffers(), *vars(module).values()]
            tables = [x for x in held if isinstance(x, Tensor) and x.dim() == 2]
            edges = any(len(x) == 2 and not x.is_floating_point() for x in tables)
            square = any(x.shape == (n, n) and x is not self._inputs[self._slot] for x in tables)
            if self._sandbox.is_sparse or edges or square:
                return "a graph"
        for name, part in module.named_modules(prefix=self._sandbox.name):
            if name == result.at.module and any("running" in n for n, _ in part.named_buffers()):
                return "batch statistics"
        return None

    def _future(self) -> Iterator[Result]:
        """Change what follows a trained position, and watch that position and those before it."""
        if self._causal is None:
            raise CannotCheck("no loss function was seen whose targets are its next inputs")
        trained = torch.nn.functional.pad(self._causal.trained, (0, 1)) & self._real
        places, results = torch.arange(trained.shape[1], device="cpu"), []
        for _ in range(2 if len(trained) > 3 else 4):
            scores = torch.rand(trained.shape, generator=self._random, device="cpu") * trained
            later = places > scores.argmax(1, keepdim=True)
            after = self._sandbox.run(self._changed_at(later))
            watch = self._watching(trained & ~later)
            if self._axis == 2:
                watch = partial(_last_axis, trained & ~later)
            results.append(self._leak("future", after, watch))
        yield max(results, key=lambda result: (result.facts["leaks"], result.change))

    def _documents(self) -> Iterator[Result]:
        """Change the first document of each packed row, and watch the others."""
        if not (self._has_known_axes and (found := find_documents(self._inputs, self._data))):
            return
        told, documents = found
        # An encoder's segments are meant to see each other.
        if self._causal is None and not re.search("(?i)position|cu_seq|doc", told):
            return
        # Its last token stays, since a model may find the boundaries by it.
        first = (documents == 0) & (documents.roll(-1, 1) == 0)
        after = self._sandbox.run(self._changed_at(first))
        yield self._leak(
            "documents", after, self._watching((documents > 0) & self._real), told=told
        )

    def _pair_mask(self) -> Iterator[Result]:
        """Change one position, and watch those that the given mask keeps from ever seeing it."""
        if not (self._has_known_axes and (found := find_pair_mask(self._inputs, self._data))):
            return
        (told, allowed), real = found, self._real
        scores = torch.rand(real.shape, generator=self._random, device="cpu")
        scores = scores * real * (~allowed & real[..., None]).sum(1)
        changed = reached = real & (scores == scores.amax(1, keepdim=True))
        while (wider := reached | (allowed & reached[:, None]).any(2)).sum() > reached.sum():
            reached = wider
        if (watched := real & ~reached & allowed.any(2)).any():
            after = self._sandbox.run(self._changed_at(changed))
            yield self._leak("mask", after, self._watching(watched), told=told)

    def _pooling(self) -> Iterator[Result]:
        """Needs no rerun: the job's own backward shows which positions its loss is made from."""
        if self._causal is None and self._padded is not None and self._padded[0]:
            (told, padded), used = self._padded, self._sandbox.used
            if used is not None and used.shape == padded.shape:
                share = float(used.cpu()[padded].float().mean())
                facts = {"input": self._slot, "told": told, "n_used": int(used.cpu()[padded].sum())}
                facts |= {"n_padded": int(padded.sum())}
                yield Result("pooling", share, self._base.returned[0], facts)

    def _padding(self) -> Iterator[Result]:
        """Change the padding, and watch the rest. The ids stay, since models look for them."""
        if self._padded is None:
            return
        (told, padded), ids = self._padded, self._inputs[self._slot]

        def disturb(given: Tensor, vectors: Tensor) -> Tensor:
            if given.shape != ids.shape or not torch.equal(given, ids):
                return vectors
            noise = torch.randn(vectors.shape, generator=self._random, device="cpu").to(vectors)
            where = (padded if self._axis else padded.T).to(vectors.device)
            return vectors + noise * vectors.std() * where[..., None]

        if self._is_text:
            after = self._sandbox.run({}, embedded=disturb)
        else:
            after = self._sandbox.run(self._changed_at(padded))
        watched = ~padded & padded.any(1, keepdim=True)
        facts = {"told": told, "n_padded": int(padded.sum()), "n_positions": padded.numel()}
        others = [x.shape for x in self._inputs.values() if x.shape[:2] != ids.shape[:2]]

        def watch(output: Output) -> Tensor | None:
            # A decoder's outputs go by the positions of another input, and none is this padding.
            if output.shape[:2] in others and len(output.shape) == 3:
                return _along(0, padded.any(1), output)
            return self._watching(watched, pooled=True)(output)

        yield self._leak("padding", after, watch, None, **facts)

    def _order(self) -> Iterator[Result]:
        """Reorder the tokens before the last ones, and watch the first module that sees them."""
        if not self._is_text or find_documents(self._inputs, self._data):
            return
        real, data = self._real, self._data.clone()
        # Two, since an end token that doubles as padding may have zeros for its embedding.
        last = real & (real.cumsum(1) >= real.sum(1, keepdim=True) - 1)
        earlier = real & ~last
        for row, where in zip(data, earlier, strict=True):
            row[where] = row[where].flip(0)
        if (data != self._data).sum() < 4:
            raise CannotCheck("its samples are too short to be reordered")
        run = partial(self._sandbox.run, exact=True)
        base, other, reordered = run({}), run(self._changed_at(earlier)), run(self._with(data))
        watch = self._watching(last, pooled=True)
        if (origin := _origin(base, other, watch, self._noise)) is None:
            at = next((output for output in base.inner if _has_attention(output)), None)
            blind = _moved(self._predicted(base), self._predicted(other), watch) == 0
            if at and self._has_known_axes and blind:
                yield Result("context", 0.0, at, {"input": self._slot})
            return
        at, shown, seen = origin
        if torch.finfo(shown.dtype).bits < 32:
            raise CannotCheck("in 16 bits, the effect of positions may be lost to rounding")
        turned = next((new for old, new in _pairs(base, reordered) if old is shown), None)
        if turned is not None and (change := _moved(shown, turned, watch)) is not None:
            module = self._sandbox.module
            parts = (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
            facts = {
                "input": self._slot,
                "other_tokens": seen,
                "causal": self._causal is not None,
                "attention": _attends(at),
                "encoding": next((name for name, _ in parts if _ENCODING.search(name)), None),
            }
            yield Result("positions", change, at, facts)

    def _other_inputs(self) -> Iterator[Result]:
        """Give each sample another sample's value of an input, and watch every output."""
        declared = inspect.signature(type(self._sandbox.module).forward).parameters
        n, told = len(self._data), self._padded and self._padded[0]
        for slot, tensor in self._inputs.items():
            if is_label(slot) or _METADATA.search(slot) or slot == told or not tensor.dim():
                continue
            # A keyword that `forward` does not name may be the collator's own note.
            if slot.partition(".")[0] not in declared and not tensor.is_floating_point():
                continue
            if slot == self._slot:
                changed = self._changed_at(self._real)
            elif len(tensor) == n and not re.search("(?i)mask|pos", slot):
                changed = {slot: tensor.roll(1, 0)}
            elif "position_ids" in slot and (tensor.diff() != 1).any():
                changed = {slot: tensor // 2}
            else:
                continue
            if torch.equal(changed[slot], tensor):
                continue
            moved = _returned(self._base, self._sandbox.run(changed))
            if not any(moved):
                # Training may drop a condition or a branch at random, and the signal may die out
                # under running statistics that have not been gathered yet.
                run = partial(self._sandbox.run, exact=True, batch_statistics=True)
                moved = _returned(run({}), run(changed))
            if None not in moved and all(o.values.isfinite().all() for o in self._base.returned):
                facts = {"input": slot, "is_main": slot == self._slot}
                yield Result(
                    "inputs", max(filter(None, moved), default=0.0), self._base.returned[0], facts
                )


def _returned(before: Rerun, after: Rerun) -> list[float | None]:
    pairs = zip(before.returned, after.returned, strict=False)
    return [_moved(old, new, _everything) for old, new in pairs]


def _is_staircase(padded: Tensor) -> bool:
    steps = padded.sum(1).diff()
    return bool((steps >= 0).all() or (steps <= 0).all())


def _everything(output: Output) -> Tensor:
    return torch.ones(output.values.shape[:2], dtype=torch.bool, device="cpu")


def _along(axis: int, watched: Tensor, output: Output) -> Tensor | None:
    """Everything of the watched samples, which lie along this axis of `output`."""
    if output.shape[axis : axis + 1] != watched.shape:
        return None
    return watched.unsqueeze(1 - axis).expand(output.values.shape[:2])


def _last_axis(watched: Tensor, output: Output) -> Tensor | None:
    """For a convolution's layout, with the positions last."""
    if output.values.shape[::2] != watched.shape or len(output.shape) != 3:
        return None
    return watched[:, None].expand(output.values.shape)
