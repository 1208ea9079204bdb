"""Works out the loss that each captured step trained on, in a job that does not log its own.

The loss is the trainer's if one reports it, and otherwise the sum of the scalars that `backward`
was given and an optimizer then applied. Each micro-batch gets a row, scaled so that the mean of
the rows over the step and the ranks is the step's loss. Their `module_type` names the source.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from distprobe.format.attempts import RankRecord
from distprobe.probe import torch_private
from distprobe.probe.errors import ErrorReporter
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.layouts import Layout, is_dtensor, local_values
from distprobe.probe.model.optimizers import held_by
from distprobe.probe.output.recorder import quietly
from distprobe.probe.output.rows import Item
from distprobe.probe.step.catalog import Catalog
from distprobe.probe.step.clock import Clock, Phase
from distprobe.probe.step.sink import RowSink

# A step that never ends must not gather losses without limit.
MAX_LOSSES = 4096


class Source(NamedTuple):
    """Who reports a loss. Where one trainer drives another, that of the lower rank counts."""

    name: str
    rank: int


BACKWARD = Source("backward", 1000)


@dataclass(eq=False)
class _Loss:
    value: Tensor
    layout: Layout
    source: Source
    # Whether the step's loss is the sum of such values, and not their mean.
    summed: bool
    # The ids of the parameters that its graph leads to, or None if it was not worth finding out.
    reaches: frozenset[int] | None = None
    # The parameters' ids whose gradients the job has cleared since.
    cleared: set[int] = field(default_factory=set)
    # The ids of the optimizers that applied it, and the keys of the models that they train.
    appliers: set[int] = field(default_factory=set)
    models: set[str] = field(default_factory=set)
    name: str | None = None


def graph_leaves(tensor: Tensor) -> set[int]:
    """The ids of the tensors in which a backward pass from `tensor` accumulates gradients."""
    leaves, seen, waiting = set(), set(), [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.add(id(node.variable))
            waiting += [following for following, _ in node.next_functions]
    return leaves


def _common_parents(names: Iterable[str]) -> list[str]:
    """The parts of the name of the innermost module that holds all these parameters."""
    levels = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return [parts[0] for parts in itertools.takewhile(lambda parts: len(set(parts)) == 1, levels)]


def _share(loss: Tensor, model: Model) -> float:
    """The factor that makes the mean of the ranks' values the loss, where the job sums them."""
    factor = 1.0
    if is_dtensor(loss):
        sharded: Any = loss
        for placement, size in zip(sharded.placements, sharded.device_mesh.shape, strict=True):
            factor *= size if placement.is_partial("sum") else 1
    # A job that divides its loss by all ranks' tokens tells FSDP to sum the gradients.
    fsdp = next((weights[0].fsdp for _, weights in model.units if weights), None)
    if isinstance(fsdp, torch_private.Fsdp2Parameter) and (divisor := fsdp.divide_factor()):
        factor *= fsdp.data_parallel_mesh().size() / divisor
    return factor


class Losses:
    def __init__(
        self,
        catalog: Catalog,
        clock: Clock,
        rows: RowSink,
        record: RankRecord,
        errors: ErrorReporter,
        only_backward: bool,
    ) -> None:
        self._catalog, self._clock, self._rows = catalog, clock, rows
        self._record, self._errors = record, errors
        self._only_backward = only_backward
        self._losses: list[_Loss] = []
        self._backwards_are_averaged = False
        # Whether a step's losses are known by its end. Before one step has shown otherwise, the job
        # may yet log its own, and a trainer that drives DeepSpeed reports after the update.
        self._prompt: bool | None = None
        # Optimizers that step in the job and train none of the probed models.
        self._others: weakref.WeakSet[Any] = weakref.WeakSet()
        # The keys of the models that the plain name `loss` is for.
        self._first_trained: set[str] = set()

    @property
    def wanted(self) -> bool:
        return self._record.loss_source != "log"

    def logged_by_user(self) -> None:
        self._record.loss_source = "log"
        self._losses = []

    def from_trainer(self, model: Model, loss: Tensor, source: Source, summed: bool) -> None:
        """A trainer may report after the update. In the middle of it, LBFGS is searching."""
        if self._clock.phase is Phase.ENDED:
            self._prompt = False
        if self._clock.phase is not Phase.UPDATING and not self._only_backward:
            if (added := self._add(model, loss, None, source, summed)) is not None:
                added.models.add(model.key)
                added.name = "loss" if self._is_first(added) else f"{model.name}.loss"

    def from_backward(
        self, loss: Tensor, inputs: Sequence[Any] | None, unscaled: Tensor | None
    ) -> None:
        if not (self._clock.kinds and self.wanted) or (model := self._catalog.first) is None:
            return
        if inputs and not self.reaches_a_model(loss, inputs):
            return
        value, scale = (loss, self._clock.loss_scale) if unscaled is None else (unscaled, None)
        added = self._add(model, value, scale, BACKWARD, summed=True)
        # Walking the graph takes time, and with one optimizer there is nothing to tell apart.
        several = len(self._catalog.active_optimizers()) + len(self._others) != 1
        if added is not None and (several or inputs or not self._first_trained):
            added.reaches = self._reached(loss, inputs)

    def backwards_are_averaged(self) -> None:
        """The trainer itself divides the gradients of this step by its number of micro-batches."""
        self._backwards_are_averaged = True

    def reaches_a_model(self, loss: Tensor, inputs: Sequence[Any] | None) -> bool:
        reached = self._reached(loss, inputs)
        weights = (w for model in self._catalog.models.values() for w in model.parameters)
        return any(id(weight.held()) in reached for weight in weights)

    def _reached(self, loss: Tensor, inputs: Sequence[Any] | None) -> frozenset[int]:
        """The ids of the parameters, as optimizers hold them, that this backward pass reaches."""
        leaves = set(map(id, inputs)) if inputs else graph_leaves(loss)
        for model in self._catalog.models.values():
            for _, weights in model.units:
                leaves |= {id(w.held()) for w in weights if id(w.leaf()) in leaves}
        return frozenset(leaves)

    def _add(
        self, model: Model, loss: Tensor, scale: float | Tensor | None, source: Source, summed: bool
    ) -> _Loss | None:
        if not (self._clock.kinds and self.wanted) or len(self._losses) > MAX_LOSSES:
            return None
        with quietly():
            value = local_values(loss).detach().reshape(())
            if torch_private.is_fake(value):
                return None
            value = (value.float() if value.element_size() < 4 else value) * _share(loss, model)
            value = value if scale is None else value / scale
        self._losses.append(_Loss(value, model.topology.local, source, summed))
        return self._losses[-1]

    def cleared(self, parameters: Iterable[Tensor]) -> None:
        """The job has called `zero_grad` on these."""
        if pending := [loss for loss in self._losses if loss.name is None]:
            keys = set(map(id, parameters))
            for loss in pending:
                loss.cleared |= keys

    def other_optimizer(self, optimizer: Any) -> None:
        self._others.add(optimizer)

    def applied_by(self, optimizer: Any) -> None:
        """`optimizer` is about to step. With None, the job has ended the step by hand."""
        pending = [loss for loss in self._losses if loss.source is BACKWARD]
        if not pending:
            return
        catalog = self._catalog
        held = set() if optimizer is None else catalog.storage(optimizer).groups().keys()
        for loss in pending:
            if held and held <= loss.cleared:
                continue
            if loss.reaches is not None and loss.reaches.isdisjoint(held):
                # Reentrant checkpointing and master weights hide which optimizer a loss is for.
                rivals = (held_by(other) for other in (*catalog.optimizers, *self._others))
                if loss.appliers or any(not loss.reaches.isdisjoint(keys) for keys in rivals):
                    continue
            loss.appliers.add(id(optimizer))
            loss.models |= catalog.models_of(optimizer) if held else catalog.models.keys()

    def step_ended(self) -> None:
        """Name this step's losses, while the optimizers that applied them are still there."""
        applied = [loss for loss in self._losses if loss.appliers]
        # An optimizer that stepped with no loss of its own had its gradients from one of these.
        unseen = set(map(id, self._clock.stepped)).difference(*(loss.appliers for loss in applied))
        names: dict[frozenset[int], str] = {}
        for loss in applied:
            loss.appliers |= unseen
            appliers = frozenset(loss.appliers)
            names[appliers] = loss.name = names.get(appliers) or self._name(loss)
        if self._prompt:
            self.write()

    def _is_first(self, loss: _Loss) -> bool:
        self._first_trained = self._first_trained or set(loss.models)
        return not self._first_trained.isdisjoint(loss.models)

    def _name(self, loss: _Loss) -> str:
        """`loss`, with a prefix unless its optimizers train all that the job has been training."""
        optimizers, first = self._catalog.active_optimizers(), self._is_first(loss)
        others = [optimizer for optimizer in optimizers if id(optimizer) not in loss.appliers]
        if first and not others:
            return "loss"
        own = [optimizer for optimizer in optimizers if id(optimizer) in loss.appliers]
        names = {weight.name for optimizer in own for weight in self._catalog.held(optimizer)}
        if first and all(w.name in names for other in others for w in self._catalog.held(other)):
            return "loss"
        shared = _common_parents(names)
        # A model's key says enough, unless another optimizer trains that model too.
        if not any(loss.models & self._catalog.models_of(other) for other in others):
            shared = list(loss.models) if len(loss.models) == 1 and any(loss.models) else shared
        if shared or not own:
            return ".".join([*shared, "loss"])
        return f"optimizer{optimizers.index(own[0])}.loss"

    def write(self) -> None:
        """Record the step's losses, if that has not been done yet."""
        losses, self._losses = self._losses, []
        averaged, self._backwards_are_averaged = self._backwards_are_averaged, False
        if len(losses) > MAX_LOSSES:
            message = (
                f"a step had over {MAX_LOSSES} backward passes, so it has no loss; log your own"
            )
            self._errors.warn("losses", message)
            return
        if not (named := [loss for loss in losses if loss.name is not None]):
            return
        source = min((loss.source for loss in named), key=lambda source: source.rank)
        self._record.loss_source = source.name
        self._prompt = self._prompt is not False
        groups: dict[str | None, list[_Loss]] = defaultdict(list)
        for loss in named:
            if loss.source == source:
                groups[loss.name].append(loss)
        for name, group in groups.items():
            summed = group[0].summed and not (averaged and source is BACKWARD)
            factor = len(group) if summed else 1
            with quietly():
                values = [loss.value * factor if factor > 1 else loss.value for loss in group]
            items = [Item(str(name), v, group[0].layout, "", source.name) for v in values]
            self._rows.record("logged", items)
