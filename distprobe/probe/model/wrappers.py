"""Sees through the modules that DDP, FSDP, torch.compile and trainers put around a model."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from distprobe.format.names import WRAPPER_PARTS
from distprobe.probe import torch_private

# Trainers' own wrappers that hold the user's model as `module`. Their subclasses do as well.
_HOLDERS = frozenset(
    {"DeepSpeedEngine", "DistributedDataParallel", "Float16Module", "_FabricModule"}
)


def wrapped(module: nn.Module) -> nn.Module | None:
    """The module that `module` merely wraps."""
    for name, child in torch_private.children(module):
        if name in WRAPPER_PARTS:
            return child
        if name == "module" and (
            isinstance(module, DistributedDataParallel | DataParallel)
            or any(kind.__name__ in _HOLDERS for kind in type(module).__mro__)
        ):
            return child
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := wrapped(module)) is not None:
        module = inner
    return module


def module_type(module: nn.Module) -> str:
    """The name of the class that the user wrote."""
    module = unwrap(module)
    kind = type(module)
    if isinstance(module, torch.jit.ScriptModule):
        return getattr(module, "original_name", kind.__name__)
    if issubclass(kind, torch_private.loaded("torch.distributed.fsdp", "FSDPModule")):
        kind = kind.__bases__[-1]
    return kind.__name__


def has_forward(module: nn.Module) -> bool:
    module = unwrap(module)
    if isinstance(module, torch.jit.ScriptModule):
        return hasattr(module, "forward")
    return type(module).forward is not nn.Module.forward


def join_name(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def walk(
    name: str, module: nn.Module, path: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Each module under each of its real names, wrappers before what they wrap."""
    if id(module) in path:
        return
    yield name, module
    inner = wrapped(module)
    for part, child in torch_private.children(module):
        yield from walk(
            name if child is inner else join_name(name, part), child, (*path, id(module))
        )


def called_children(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The children of `module`, with lists and dicts of modules opened."""
    for part, child in torch_private.children(unwrap(module)):
        if has_forward(child):
            yield join_name(name, part), child
        else:
            yield from called_children(join_name(name, part), child)


def entry(outer: nn.Module) -> nn.Module:
    """Where a pass enters the model: below DDP, which jobs can bypass, and outside compilation."""
    inner = unwrap(outer)
    module: nn.Module | None = outer
    while module is not None and wrapped(module) is not inner:
        module = wrapped(module)
    return module if module is not None and torch_private.is_compiled(module) else inner
