"""The `pulse` probe: measures the gradients and the blocks' outputs of every step, cheaply.

The writer pools the results into a few rows, and keeps each tensor's own in memory for a while.
Nothing here hooks a parameter or builds a row, and what describes the gradients is reused from
step to step.
"""

import time
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.model.optimizers import inner_optimizers, setting
from distprobe.probe.model.weights import Weight
from distprobe.probe.output.recorder import Recorder, quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.output.samples import KIND, OPTIONS, RETURNED, Described, Sample, Tensors
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock
from distprobe.probe.step.reduction import reduced_by_hand, reduces_later
from distprobe.probe.step.update import Storage
from distprobe.probe.step.waiting import Waiting
from distprobe.stats import Meter, Piece, PieceLike

# A step that never ends hands its outputs over once there are this many.
_MAX_OUTPUTS = 4096


@dataclass
class _Trained:
    """The selected parameters of one optimizer, from the last to the first."""

    # The ids of the optimizer's groups, which loading a state dict replaces.
    identity: list[int]
    # False if the optimizer holds master weights, and none of the model's own.
    holds_them: bool
    weights: list[Weight]
    # The optimizer's groups, and for each weight the position of its own among them.
    groups: list[dict[str, Any] | None]
    group_of: dict[Weight, int]
    by_hand: bool
    # The weights that last had a gradient, with its layout, and the description of those.
    seen: list[Any] | None = None
    tensors: Tensors | None = None


class Pulse:
    def __init__(
        self, catalog: Catalog, clock: Clock, recorder: Recorder, errors: ErrorReporter
    ) -> None:
        self._catalog, self._clock, self._recorder = catalog, clock, recorder
        self._trained: weakref.WeakKeyDictionary[Any, _Trained] = weakref.WeakKeyDictionary()
        self._errors = errors
        budget = recorder.budget.device
        self._waiting = Waiting(budget, OPTIONS, self._read_outputs, self._lost_outputs)
        # The outputs that have been measured since the last sample, and whether any were lost.
        self._outputs: list[Described] = []
        self._meter = Meter(OPTIONS)
        self._incomplete = False
        # The same for the gradients of the first block's outputs.
        self._returned: list[Described] = []
        self._returned_meter = Meter(OPTIONS)
        # By the id of the optimizer, the unclipped gradients that its next step will apply.
        self._unclipped: dict[int, Sample | None] = {}
        # The backward passes of this step, and of the one before.
        self._n_passes = self._usual_passes = 0

    def plan(self) -> None:
        self._trained.clear()

    def outputs(self, items: Sequence[Item], may_wait: bool) -> None:
        if self._recorder.forked:
            return
        for name, tensor, layout, slot, kind, *_ in items:
            if tensor is not None and tensor.is_floating_point():
                seq = self._recorder.next_place(self._clock.step)
                described = Described(name, slot, kind, tensor.dtype, tensor.shape, layout, seq)
                self._waiting.add(described, torch_private.view_of(tensor), may_wait)
        if len(self._outputs) >= _MAX_OUTPUTS:
            self._submit_outputs()

    def _read_outputs(self, described: list[Described], tensors: list[Tensor]) -> None:
        with quietly():
            self._meter.add([(tensor, None, None) for tensor in tensors])
        self._outputs += described

    def _lost_outputs(self, count: int) -> None:
        self._incomplete = True
        self._errors.warn(
            "pulse outputs",
            "one step's pulse has no row of the blocks' outputs, since the job changed or freed "
            "one before it was read; from now on each is read at once",
        )

    def output_gradient(self, item: Item) -> None:
        """The end of the rank's own backward pass, which no other rank's NaN has reached yet."""
        name, tensor, layout, slot, kind, scale, *_ = item
        if tensor is not None and KIND in self._clock.kinds:
            with quietly():
                self._returned_meter.add([Piece(tensor, None, scale)])
            self._returned.append(Described(name, slot, kind, tensor.dtype, tensor.shape, layout))

    def backward_starts(self) -> None:
        self._waiting.flush()

    def _submit_outputs(self) -> None:
        self._waiting.flush()
        outputs, self._outputs, readings = self._outputs, [], self._meter.take()
        if outputs and not self._incomplete:
            step = self._clock.step
            self._submit(Sample(step, "activation", time.time(), Tensors(outputs), readings))
        self._incomplete = False
        if returned := self._returned:
            self._returned, readings = [], self._returned_meter.take()
            self._submit(
                Sample(self._clock.step, RETURNED, time.time(), Tensors(returned), readings)
            )

    def _submit(self, sample: Sample) -> None:
        sample.has_rows = sample.kind in self._clock.kinds
        self._recorder.add_sample(sample)

    def backward_ended(self) -> None:
        if KIND not in self._clock.kinds:
            return
        self._n_passes += 1
        self._unclipped.clear()
        # Only the last micro-batch counts, and most steps have as many as the one before.
        if self._n_passes >= self._usual_passes and not reduces_later(
            self._catalog.models.values()
        ):
            for optimizer in self._catalog.active_optimizers():
                storage = self._catalog.storage(optimizer)
                if not (storage.trainer_reduces or self._of(optimizer).by_hand):
                    self._hold(optimizer)

    def reduced(self, optimizer: Any) -> None:
        if KIND in self._clock.kinds:
            for each in self._catalog.active_optimizers():
                if optimizer is None or each is optimizer:
                    self._hold(each)

    def _hold(self, optimizer: Any) -> None:
        if not self._clock.has_stepped(optimizer):
            sample = self._measure(optimizer, "unclipped_grad", self._clock.loss_scale)
            self._unclipped[id(optimizer)] = sample

    def before_update(
        self, optimizer: Any, scale: float | Tensor | None, replayed: Container[int] | None
    ) -> None:
        """Gradients that could not be read before clipping are read now."""
        if KIND not in self._clock.kinds:
            return
        self._submit_outputs()
        sample = self._unclipped.pop(id(optimizer), None)
        if sample is None or replayed is not None:
            sample = self._measure(optimizer, "grad", scale, replayed)
        if sample is not None:
            groups = self._of(optimizer).groups
            sample.rates = [(setting(group, "lr"), setting(group, "eps")) for group in groups]
            self._submit(sample)

    def step_ended(self) -> None:
        self._submit_outputs()
        self._waiting.step_ended()
        self._unclipped.clear()
        self._usual_passes, self._n_passes = self._n_passes, 0

    def _of(self, optimizer: Any) -> _Trained:
        layers = (optimizer, *inner_optimizers(optimizer))
        identity = [id(group) for each in layers for group in each.param_groups]
        trained = self._trained.get(optimizer)
        if trained is None or trained.identity != identity:
            catalog = self._catalog
            own = catalog.update(optimizer, None)
            update = own if own.groups else catalog.update(None, None)
            weights = update.among(catalog.weights(KIND))[::-1]
            groups = {id(update.groups[weight]): update.groups[weight] for weight in weights}
            positions = {key: n for n, key in enumerate(groups)}
            trained = self._trained[optimizer] = _Trained(
                identity=identity,
                holds_them=update is own,
                weights=weights,
                groups=list(groups.values()),
                group_of={weight: positions[id(update.groups[weight])] for weight in weights},
                by_hand=any(reduced_by_hand(catalog.models[w.model], w) for w in weights),
            )
        return trained

    def _measure(
        self,
        optimizer: Any,
        kind: str,
        scale: float | Tensor | None,
        replayed: Container[int] | None = None,
    ) -> Sample | None:
        trained = self._of(optimizer)
        storage = self._catalog.storage(optimizer) if trained.holds_them else Storage(None)
        gradient = storage.gradient
        pieces: list[PieceLike] = []
        seen: list[Any] = []
        for weight in trained.weights:
            if (placed := gradient(weight)) is not None:
                pieces.append((placed[0], None, scale))
                seen += (weight, placed[1])
        if not pieces:
            return None
        if replayed is not None:
            if any(t.is_sparse or t.data_ptr() not in replayed for t, _, _ in pieces):
                return None
        if trained.tensors is None or seen != trained.seen:
            weights, layouts = seen[::2], seen[1::2]
            items = [
                Described(w.name, "", w.module_type, tensor.dtype, tensor.shape, layout)
                for w, layout, (tensor, _, _) in zip(weights, layouts, pieces, strict=True)
            ]
            trained.seen = seen
            trained.tensors = Tensors(items, [trained.group_of[weight] for weight in weights])
        meter = Meter(OPTIONS)
        with quietly():
            meter.add(pieces)
        return Sample(self._clock.step, kind, time.time(), trained.tensors, meter.take())
