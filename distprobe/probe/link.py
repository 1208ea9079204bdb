"""Passes what the adapters see on to the session, if it is about one of the probe's models."""

import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from torch import Tensor, nn

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.graph_capture import CAPTURE
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.model.inspection import Model
from distprobe.probe.model.wrappers import unwrap
from distprobe.probe.saves.recording import Saves
from distprobe.probe.session import Session
from distprobe.probe.step.clock import Phase
from distprobe.probe.step.losses import Source
from distprobe.probe.step.update import Storage

_READ_IN_FORWARD = {"input", "activation", "activation_grad", "reference", "pulse"}
_READ_IN_BACKWARD = {"local_grad", "unclipped_grad"}
# The hooks that a graph of nothing but an optimizer's step passes over.
_NO_MODULE_RAN = {"follow the optimizer", "follow torch"}


class Finder(Protocol):
    """Finds models that were not given to `attach`."""

    def trainer_trains(self, model: nn.Module) -> None: ...
    def optimizer_steps(self, optimizer: Any) -> None: ...


class TrainerLink:
    """The `TrainerEvents` of one probe. See that protocol for what each method means.

    A script's session starts only once it trains, so until then `session` is None.
    """

    def __init__(self, finder: Finder) -> None:
        self.session: Session | None = None
        self.saves: Saves | None = None
        self._finder = finder
        # The key of the probe's model that each trainer's model is, holds or is a part of.
        self._keys: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()
        self._in_trainers_update = False
        self._early_warnings: dict[str, str] = {}

    def started(self, session: Session) -> None:
        self.session, self.saves = session, Saves(session)
        for topic, message in self._early_warnings.items():
            session.errors.warn(topic, message)

    def guarded(self, doing: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def hook(*args: Any) -> Any:
            if CAPTURE.graphs or CAPTURE.inferring_shapes:
                CAPTURE.missed.add(doing)
                return None
            try:
                return function(*args)
            except Exception as error:
                if self.session is not None:
                    self.session.errors.report(doing, error)
                elif isinstance(error, ConfigError):
                    raise
                else:
                    # A process that never trains must not join the run to say this.
                    self.warn(doing, f"could not {doing}: {type(error).__name__}: {error}")
                return None

        torch_private.never_compile_alone(hook)
        return hook

    def warn(self, topic: str, message: str) -> None:
        if self.session is None:
            self._early_warnings[topic] = message
        else:
            self.session.errors.warn(topic, message)

    def _find(self, module: nn.Module | None) -> tuple[Session, Model] | None:
        session = self.session
        if session is None or session.output.recorder.forked:
            return None
        catalog = session.catalog
        if module is None:
            return None if catalog.first is None else (session, catalog.first)
        if self._keys.get(module) not in catalog.models:
            related = [
                (model.key not in catalog.trained, model.inner is not unwrap(module), model.key)
                for model in catalog.related(module)
            ]
            if not related:
                return None
            self._keys[module] = min(related)[-1]
        return session, catalog.models[self._keys[module]]

    def step_comes(self, model: nn.Module, number: int, loss_scale: float | None = None) -> None:
        self._finder.trainer_trains(model)
        if found := self._find(model):
            found[0].announce(number, loss_scale)

    def batch(self, model: nn.Module, batch: Any) -> None:
        if (found := self._find(model)) and found[1].inner is unwrap(model):
            session, key = found[0], found[1].key
            session.forwards.fed_by_trainer.add(key)
            if session.training_pass(key) and "input" in session.clock.kinds:
                session.inputs(session.catalog.models[key], tensors_in(batch))

    def loss(self, model: nn.Module | None, loss: Tensor, source: Source, summed: bool) -> None:
        if isinstance(loss, Tensor) and loss.numel() == 1 and (found := self._find(model)):
            session, ours = found
            # A loss with no graph is reported after its backward pass, and may follow the update.
            if session.clock.phase is Phase.WAITING or loss.requires_grad:
                session.begin()
            session.losses.from_trainer(ours, loss, source, summed)

    def backward(self, loss: Tensor, inputs: Sequence[Any] | None, unscaled: Tensor | None) -> None:
        if self.session is not None:
            self.session.backward(loss, inputs, unscaled)

    def backward_ended(self) -> None:
        if self.session is not None and self.session.clock.phase is Phase.RUNNING:
            self.session.pulse.backward_ended()
            self.session.setup.backward_ended()

    def backwards_are_averaged(self) -> None:
        if self.session is not None:
            self.session.losses.backwards_are_averaged()

    def scaled(self, scale: Tensor) -> None:
        if self.session is not None:
            self.session.scaled(scale)

    def gradients_cleared(self, parameters: Iterable[Tensor]) -> None:
        if self.session is not None:
            self.session.losses.cleared(parameters)

    def gradients_reduced(self, optimizer: Any = None) -> None:
        if self.session is not None:
            self.session.reduced(optimizer)

    def keeps(
        self, model: nn.Module | None, optimizer: Any, storage: Callable[[Any], Storage]
    ) -> None:
        if found := self._find(model):
            found[0].catalog.use_storage(optimizer, storage)

    def counts(self, optimizer: Any) -> bool:
        if self.session is None or self._in_trainers_update:
            return False
        self._finder.optimizer_steps(optimizer)
        return self.session.counts(optimizer)

    def before_update(self, optimizer: Any, still_scaled: bool) -> None:
        if self.session is not None:
            self.session.before_update(optimizer, still_scaled)
        if self.saves is not None:
            self.saves.before_update(optimizer)

    def after_update(self, optimizer: Any) -> None:
        if self.session is not None:
            self.session.after_update(optimizer)

    @contextmanager
    def updating(
        self, model: nn.Module | None, optimizer: Any, still_scaled: bool
    ) -> Iterator[None]:
        if (found := self._find(model)) is None:
            yield
            return
        session = found[0]
        session.catalog.add_optimizer(optimizer)
        self.before_update(optimizer, still_scaled)
        self._in_trainers_update = True
        try:
            yield
        finally:
            self._in_trainers_update = False
        session.after_update(optimizer)

    def applies(self, stepping: Container[int], factor: float) -> None:
        if self.session is not None:
            self.session.applying(stepping, factor)

    def graph_captured(self, has_backward: bool, whole_step: bool) -> None:
        if (session := self.session) is None:
            return
        kinds = set(_READ_IN_FORWARD) if CAPTURE.missed - _NO_MODULE_RAN else set()
        kinds |= _READ_IN_BACKWARD if has_backward else set()
        lost = [chosen.probe for kind, chosen in session.catalog.planned.items() if kind in kinds]
        lost += sorted(doing for doing in CAPTURE.missed if doing.startswith("log "))
        if lost:
            session.errors.warn(
                f"graph {lost}",
                "no hook runs when a CUDA graph is replayed, so these read nothing inside the "
                f"job's graph: {', '.join(lost)}; weights and .grad are still read",
            )
        if whole_step and session.settings.keys.stop_on_nan:
            session.errors.warn(
                "graph stop",
                "the optimizer steps inside a CUDA graph, so stop_on_nan ends the job only after "
                "the update that applied a non-finite gradient",
            )

    def graph_replays(self, optimizers: list[Any]) -> None:
        if self.session is not None and self.saves is not None:
            self.session.before_replay(optimizers)
            for optimizer in optimizers:
                self.saves.before_update(optimizer)

    def graph_updated(self, optimizer: Any, gradients: Container[int]) -> None:
        if self.session is not None:
            self.session.before_update(optimizer, still_scaled=False, replayed=gradients)
            self.session.after_update(optimizer)

    def saved(self, model: nn.Module, path: Any) -> None:
        if self.saves is not None and (found := self._find(model)):
            self.saves.checkpoint(path, found[1])
