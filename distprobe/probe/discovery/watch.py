"""Finds a job's models and optimizers as it uses them, for a script that never calls `attach`."""

import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import ModuleHook
from distprobe.probe.model.inspection import inspect_model
from distprobe.probe.model.matching import list_names, match_patterns, require_matches
from distprobe.probe.model.optimizers import Optimizers, held_by, innermost
from distprobe.probe.model.surroundings import ModuleRegistry, Surroundings, has_weights
from distprobe.probe.model.wrappers import module_type, unwrap
from distprobe.probe.patching import patch
from distprobe.probe.session import Session
from distprobe.probe.step.clock import Phase

_COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


class Discovery:
    """Watches every module call from the time that an optimizer exists until a step has ended."""

    def __init__(
        self, start: Callable[[], Session], registry: ModuleRegistry, may_start: Callable[[], bool]
    ) -> None:
        self._start, self._registry = start, registry
        self._may_start = may_start
        self._session: Session | None = None
        self._optimizers = Optimizers()
        self._known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # Trained models that have yet to be called.
        self._awaited: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._keys: set[str] = set()
        self._hook: Any = None
        self._forget_compile: Callable[[], None] | None = None
        # How many steps had ended when the job last built an optimizer.
        self._n_ended = 0
        # Every optimizer's constructor calls this, and torch has no hook for a new optimizer.
        self._unpatch = patch(Optimizer, "add_param_group", self._group_added)

    def explain_silence(self) -> str | None:
        """Why nothing was hooked, if nothing was."""
        if self._keys:
            return None
        if self._hook is None:
            return (
                "nothing was captured: the job built no torch optimizer. If it has none, call "
                "distprobe.attach(model) and probe.step() in it"
            )
        return "nothing was captured: the script called no torch.nn.Module with parameters"

    def close(self) -> None:
        self._unpatch()
        self._stop_watching()

    def trainer_trains(self, model: nn.Module) -> None:
        if model not in self._known:
            self._adopt(model)

    def optimizer_steps(self, optimizer: Any) -> None:
        """The model that it trains has been called by now, and so is known."""

    def _group_added(
        self, original: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        original(optimizer, *args, **kwargs)
        self._optimizers.add(optimizer)
        self._n_ended = self._session.clock.n_ended if self._session else 0
        if self._forget_compile is None:
            warnings.filterwarnings("ignore", _COMPILE_WARNING)
            self._hook = register_module_forward_pre_hook(self._called)
            self._forget_compile = torch_private.on_compile_start(self._compiling)

    def _stop_watching(self) -> None:
        if self._forget_compile is not None:
            self._hook.remove()
            self._forget_compile()
            self._forget_compile = None

    def _called(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        session = self._session
        # Compiled code guards on the global hooks, so removing ours would recompile it.
        if session and session.clock.n_ended > self._n_ended and not self._awaited:
            if module in self._known and not torch_private.has_compiled():
                self._stop_watching()
        if module in self._known or torch_private.in_backward() or torch_private.is_tracing():
            return
        if not has_weights(module):
            return
        earlier = torch_private.pre_hooks(module)
        self._adopt(module)
        # torch has already listed the hooks that this call will run.
        kwargs = torch_private.kwargs_of_call(sys._getframe())
        for hook in torch_private.pre_hooks(module):
            if isinstance(hook, ModuleHook) and hook not in earlier:
                hook(module, args, kwargs)

    def _compiling(self, *details: Any) -> None:
        """A model that is called only from compiled code must be hooked before it is traced."""
        if not self._keys or self._awaited:
            self._adopt(None)

    def _adopt(self, called: nn.Module | None) -> None:
        if not self._may_start():
            self._stop_watching()
            return
        session = self._session = self._session or self._start()
        try:
            self._take_on(session, called)
        except Exception as error:
            self._known.update(() if called is None else called.modules())
            session.errors.report("hook a model", error)

    def _take_on(self, session: Session, called: nn.Module | None) -> None:
        around = self._registry.look()
        for optimizer in self._optimizers:
            session.catalog.add_optimizer(innermost(optimizer))
        roots = around.roots()
        held = {key for optimizer in self._optimizers for key in held_by(optimizer)}
        trained = _distinct(
            [r for r in roots if any(id(p) in held for p in r.parameters())], called
        )
        self._awaited.update(root for root in trained if root not in self._adopted)
        if called is None:
            chosen = sorted(self._awaited, key=module_type)
        else:
            inner = unwrap(called)
            holders = [
                root for root in (*trained, *roots) if any(m is inner for m in root.modules())
            ]
            chosen = holders[:1] or [inner]
        first = not self._keys
        for root in chosen:
            self._known.update(around.outermost(root).modules())
            self._awaited.discard(root)
            if root not in self._adopted:
                self._adopted.add(root)
                alone = trained in ([root], []) and "" not in self._keys
                key = "" if alone else self._key(root, around)
                self._keys.add(key)
                session.catalog.add_models({key: root}, around)
                if root in trained and session.clock.phase is Phase.ENDED:
                    # A sweep goes on to its next model. The others wake if they run again.
                    session.catalog.rest(but=[key])
        self._known.update(() if called is None else called.modules())
        if first and self._keys:
            self._check_patterns(session, around, alone=len(trained) < 2)

    def _key(self, root: nn.Module, around: Surroundings) -> str:
        stage = around.stage_of(root)
        key = name = module_type(root) if stage is None else f"stage{stage.stage_index}"
        copy = 1
        while key in self._keys:
            copy += 1
            key = f"{name}_{copy}"
        return key

    def _check_patterns(self, session: Session, around: Surroundings, alone: bool) -> None:
        """Check the selection against the models to come as well, before the first step."""
        settings, launch = session.settings, session.output.launch
        models = list(session.catalog.models.values())
        if settings.keys.list_names or not all(
            match_patterns(session.catalog.selections, models).values()
        ):
            for root in around.roots():
                trained = root in self._awaited
                if root not in self._adopted and (trained or not settings.keys.list_names):
                    key = "" if trained and alone else self._key(root, around)
                    outer, stage = around.outermost(root), around.stage_of(root)
                    models.append(inspect_model(key, outer, stage, settings.declared, launch))
            if models[0].topology.whole_model:
                try:
                    require_matches(session.catalog.selections, models)
                except ConfigError:
                    self._stop_watching()
                    raise
        if settings.keys.list_names:
            list_names(session.catalog.selections, models, launch.rank)


def _distinct(roots: list[nn.Module], called: nn.Module | None) -> list[nn.Module]:
    """`roots` without those that only hold the parameters of another, as a loss may."""
    held = {root: {id(parameter) for parameter in root.parameters()} for root in roots}
    kept: list[nn.Module] = []
    inner = None if called is None else unwrap(called)
    for root in sorted(roots, key=lambda root: (root is not inner, -len(held[root]))):
        if not any(held[root] <= held[other] for other in kept):
            kept.append(root)
    return kept


torch_private.never_compile_alone(Discovery._called)
