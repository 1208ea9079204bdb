"""Works out which model a called module belongs to, names it, and gives it to a session."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

from distprobe.probe import torch_private
from distprobe.probe.hooks.modules import ModuleHook
from distprobe.probe.model.inspection import inspect_model
from distprobe.probe.model.matching import list_names, match_patterns, require_matches
from distprobe.probe.model.optimizers import Optimizers, held_by, innermost
from distprobe.probe.model.surroundings import ModuleRegistry, Surroundings, has_weights
from distprobe.probe.model.wrappers import module_type, unwrap
from distprobe.probe.session import Session
from distprobe.probe.step.clock import Phase

# Our global hook does nothing while it is traced, so what torch warns of cannot happen.
COMPILE_WARNING = r"Using `torch.compile\(module\)` when there are global hooks"


def may_be_a_model(module: nn.Module) -> bool:
    """Whether this is a real call of a module with weights, and not a recomputation or a trace."""
    return not (torch_private.in_backward() or torch_private.is_tracing()) and has_weights(module)


@contextmanager
def hooking_in_call(module: nn.Module, args: Any, hook_frame: FrameType) -> Iterator[None]:
    """Run the pre-hooks that the block adds to `module`, from the global hook in `hook_frame`.

    torch listed the hooks that this call will run before it called the global one.
    """
    earlier = torch_private.pre_hooks(module)
    yield
    kwargs = torch_private.kwargs_of_call(hook_frame)
    for hook in torch_private.pre_hooks(module):
        if isinstance(hook, ModuleHook) and hook not in earlier:
            hook(module, args, kwargs)


class Adoption:
    """With `checks_patterns`, the first model stops the job if a pattern matches no name."""

    def __init__(self, session: Session, registry: ModuleRegistry, checks_patterns: bool) -> None:
        self.session = session
        # Every module whose call can tell nothing new.
        self.known: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        # Trained models that have yet to be called.
        self.awaited: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.keys: set[str] = set()
        self._registry, self._checks_patterns = registry, checks_patterns
        self._adopted: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def adopt(self, called: nn.Module | None, optimizers: Optimizers) -> None:
        """Take on the model of `called`, or with None every model that `optimizers` train."""
        try:
            self._take_on(called, optimizers)
        except Exception as error:
            self.known.update(() if called is None else called.modules())
            self.session.errors.report("hook a model", error)

    def _take_on(self, called: nn.Module | None, optimizers: Optimizers) -> None:
        session, around = self.session, self._registry.look()
        for optimizer in optimizers:
            session.catalog.add_optimizer(innermost(optimizer))
        roots = around.roots()
        held = {key for optimizer in optimizers for key in held_by(optimizer)}
        trained = _distinct(
            [r for r in roots if any(id(p) in held for p in r.parameters())], called
        )
        self.awaited.update(root for root in trained if root not in self._adopted)
        if called is None:
            chosen = sorted(self.awaited, key=module_type)
        else:
            inner = unwrap(called)
            holders = [
                root for root in (*trained, *roots) if any(m is inner for m in root.modules())
            ]
            chosen = holders[:1] or [inner]
        first = not self.keys
        for root in chosen:
            self.known.update(around.outermost(root).modules())
            self.awaited.discard(root)
            if root not in self._adopted:
                self._adopted.add(root)
                alone = trained in ([root], []) and "" not in self.keys
                key = "" if alone else self._key(root, around)
                self.keys.add(key)
                session.catalog.add_models({key: root}, around)
                if root in trained and session.clock.phase is Phase.ENDED:
                    # A sweep goes on to its next model. The others wake if they run again.
                    session.catalog.rest(but=[key])
        self.known.update(() if called is None else called.modules())
        if first and self.keys and self._checks_patterns:
            self._check_patterns(session, around, alone=len(trained) < 2)

    def _key(self, root: nn.Module, around: Surroundings) -> str:
        stage = around.stage_of(root)
        key = name = module_type(root) if stage is None else f"stage{stage.stage_index}"
        copy = 1
        while key in self.keys:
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
                trained = root in self.awaited
                if root not in self._adopted and (trained or not settings.keys.list_names):
                    key = "" if trained and alone else self._key(root, around)
                    outer, stage = around.outermost(root), around.stage_of(root)
                    models.append(inspect_model(key, outer, stage, settings.declared, launch))
            if models[0].topology.whole_model:
                require_matches(session.catalog.selections, models)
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
