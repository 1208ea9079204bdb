"""Finds the wrappers and pipeline stages that a job has built around a model and never told of."""

import gc
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import nn

from distprobe.probe import torch_private
from distprobe.probe.model.wrappers import unwrap
from distprobe.probe.patching import patch, patch_on_import

# The reference probe's copies of modules, by id. They linger until the garbage collector runs.
OWN_COPIES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Surroundings:
    """The job's modules and pipeline stages at one moment. It holds them, so do not keep it."""

    modules: list[nn.Module]
    stages: list[Any]

    def outermost(self, module: nn.Module) -> nn.Module:
        """`module` with all the wrappers that the job has put around it."""
        inner = unwrap(module)
        wrappers = [m for m in self.modules if m is not inner and unwrap(m) is inner]
        # A job can hold several, such as a compiled copy for evaluation. DDP's tells the most.
        return max([module, *wrappers], key=_weight_as_wrapper)

    def stage_of(self, module: nn.Module) -> Any:
        inner = unwrap(module)
        return next((stage for stage in self.stages if unwrap(stage.submod) is inner), None)

    def roots(self) -> list[nn.Module]:
        """The unwrapped modules that have parameters and are part of no other."""
        parts = {
            id(unwrap(child))
            for module in self.modules
            if unwrap(module) is module
            for _, child in torch_private.children(module)
        }
        return [
            module
            for module in self.modules
            if unwrap(module) is module and id(module) not in parts and has_weights(module)
        ]


def has_weights(module: nn.Module) -> bool:
    try:
        return next(module.parameters(), None) is not None
    except Exception:
        # A job also holds modules that are half built, or that only stand in for others.
        return False


def _weight_as_wrapper(wrapper: nn.Module) -> tuple[bool, int]:
    modules = list(wrapper.modules())
    return any(hasattr(module, "process_group") for module in modules[:4]), len(modules)


def _subclass_ids(base: type) -> set[int]:
    """The ids of `base` and its subclasses. Over a whole heap, `issubclass` takes twice as long."""
    return {id(base)}.union(*map(_subclass_ids, type.__subclasses__(base)))


class ModuleRegistry:
    """Knows, weakly, each module and pipeline stage that the job builds, copies or unpickles.

    With `scan`, it learns of those that exist already by one pass over the heap.
    """

    def __init__(self, scan: bool) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # The garbage collector does not list what `gc.freeze()` has frozen.
        self._missed_some = scan and gc.get_freeze_count() > 0
        self._patches = ExitStack()
        for name in ("__init__", "__setstate__"):
            self._patches.callback(patch(nn.Module, name, self._noting))
        stage = "torch.distributed.pipelining.stage:_PipelineStageBase.__init__"
        self._patches.callback(patch_on_import(stage, self._noting, missing=lambda _: None))
        if scan:
            self._note(gc.get_objects())

    def close(self) -> None:
        self._patches.close()

    def _noting(
        self, original: Callable[..., Any], built: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._known[id(built)] = built
        return original(built, *args, **kwargs)

    def _note(self, objects: Iterable[Any]) -> None:
        kinds = _subclass_ids(nn.Module)
        if stage := torch_private.pipeline_stage_class():
            kinds |= _subclass_ids(stage)
        # By type, not isinstance: lazy proxies and deprecated objects act on `__class__`.
        self._known.update({id(item): item for item in objects if id(type(item)) in kinds})

    def look(self) -> Surroundings:
        if self._missed_some:
            # The wrappers and the stage of a model that is running are on the stack.
            self._note(torch_private.callers())
        # In the order in which they were built, which is the same on every rank.
        found = [
            alive for reference in self._known.valuerefs() if (alive := reference()) is not None
        ]
        modules = [m for m in found if isinstance(m, nn.Module) and torch_private.is_built(m)]
        return Surroundings(
            modules=[module for module in modules if id(module) not in OWN_COPIES],
            stages=[s for s in found if not isinstance(s, nn.Module) and hasattr(s, "submod")],
        )
