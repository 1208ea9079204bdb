"""Finds what a job has built around a model and never passed to us: wrappers, stages, trainers."""

import gc
import weakref
from dataclasses import dataclass
from typing import Any

from torch import nn

from distprobe.probe import torch_private
from distprobe.probe.model.inspection import unwrap

# The reference probe's copies of modules, by id. They linger until the garbage collector runs.
OWN_COPIES: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Surroundings:
    """The job's objects at one moment. Looking takes a pass over the heap, so it is rare."""

    modules: list[nn.Module]
    stages: list[Any]
    # Instances of the further classes that were asked for.
    others: list[Any]

    def outermost(self, module: nn.Module) -> nn.Module:
        """`module` with all the wrappers that the job has put around it."""
        inner = unwrap(module)
        wrappers = [m for m in self.modules if m is not inner and unwrap(m) is inner]
        # A job can hold several, such as a compiled copy for evaluation. DDP's tells the most.
        return max(wrappers, key=_weight_as_wrapper, default=module)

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
        return bool(list(module.parameters()))
    except Exception:
        # The heap also holds modules that are half built, or that only stand in for others.
        return False


def _weight_as_wrapper(wrapper: nn.Module) -> tuple[bool, int]:
    modules = list(wrapper.modules())
    return any(hasattr(module, "process_group") for module in modules[:4]), len(modules)


def scan_heap(others: tuple[type, ...] = ()) -> Surroundings:
    stage = torch_private.pipeline_stage_class()
    # By type, not isinstance: lazy proxies and deprecated objects act on `__class__`.
    found = [
        item for item in gc.get_objects() if issubclass(type(item), (nn.Module, stage, others))
    ]
    modules = [m for m in found if isinstance(m, nn.Module) and torch_private.is_built(m)]
    return Surroundings(
        modules=[module for module in modules if id(module) not in OWN_COPIES],
        stages=[s for s in found if isinstance(s, stage) and hasattr(s, "submod")],
        others=[item for item in found if isinstance(item, others)],
    )
