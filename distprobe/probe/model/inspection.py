"""A model as the probes see it: its modules, parameters and buffers under their real names."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from distprobe.format.names import WRAPPER_PARTS
from distprobe.format.selection import Selection
from distprobe.probe import torch_private
from distprobe.probe.launch import Launch
from distprobe.probe.model import zero
from distprobe.probe.model.topology import Declared, Topology, find_topology
from distprobe.probe.model.weights import Weight, parameter_layout

# Trainers' own wrappers that hold the user's model as `module`.
_HOLDERS = ("DeepSpeedEngine", "DistributedDataParallel", "Float16Module", "_FabricModule")


@dataclass(frozen=True, eq=False)
class Model:
    """One of the job's models."""

    # What its input rows are called, and its own output if it has no children.
    name: str
    root: nn.Module
    # The outermost module of each name: hooks there stay out of a compiled block.
    modules: dict[str, nn.Module]
    # What the module probes take when no pattern is given.
    blocks: tuple[str, ...]
    parameters: tuple[Weight, ...]
    buffers: tuple[Weight, ...]
    aliases: dict[str, str]
    # Each parameter's name as the job's own wrappers give it.
    wrapped_names: dict[str, str]
    # FSDP's units, each with the parameters that it gathers.
    units: tuple[tuple[nn.Module, tuple[Weight, ...]], ...]
    topology: Topology
    ddp: Any
    stage: Any
    # DeepSpeed's, if it runs the model.
    engine: Any
    compute_dtype: torch.dtype | None

    def names(self, target: str) -> list[str]:
        """Every name that a probe of this target could take."""
        if target == "module":
            return [name for name, module in self.modules.items() if has_forward(module)]
        weights = {"parameter": self.parameters, "buffer": self.buffers}.get(target)
        return [self.name] if weights is None else [weight.name for weight in weights]

    def chosen(self, selection: Selection) -> list[str]:
        """The names that `selection` takes. Patterns do not apply to a model's inputs."""
        if selection.target == "input":
            return [self.name]
        if selection.kind in zero.HIDDEN_KINDS and zero.hides_gradients(self.engine):
            return []
        # A reference check is cheap to read however many modules it covers.
        by_default = selection.target == "module" and not selection.include
        by_default = by_default and selection.probe != "reference"
        names = self.blocks if by_default else self.names(selection.target)
        taken = {name for name in names if selection.takes(name)}
        if selection.include:
            taken |= {name for alias, name in self.aliases.items() if selection.takes(alias)}
        return [name for name in names if name in taken]


def _wrapped(module: nn.Module) -> nn.Module | None:
    """The module that `module` merely wraps."""
    holds = isinstance(module, DistributedDataParallel | DataParallel)
    holds = holds or type(module).__name__ in _HOLDERS
    for name, child in torch_private.children(module):
        if name in WRAPPER_PARTS or (holds and name == "module"):
            return child
    return None


def unwrap(module: nn.Module) -> nn.Module:
    while (inner := _wrapped(module)) is not None:
        module = inner
    return module


def module_type(module: nn.Module) -> str:
    kind = type(unwrap(module))
    if issubclass(kind, torch_private.loaded("torch.distributed.fsdp", "FSDPModule")):
        kind = kind.__bases__[-1]
    return kind.__name__


def has_forward(module: nn.Module) -> bool:
    return type(unwrap(module)).forward is not nn.Module.forward


def _join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _walk(name: str, module: nn.Module, path: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Each module under each of its real names, wrappers before what they wrap."""
    if id(module) in path:
        return
    yield name, module
    inner = _wrapped(module)
    for part, child in torch_private.children(module):
        yield from _walk(name if child is inner else _join(name, part), child, (*path, id(module)))


def called_children(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The children of `module`, with lists and dicts of modules opened."""
    for part, child in torch_private.children(unwrap(module)):
        if has_forward(child):
            yield _join(name, part), child
        else:
            yield from called_children(_join(name, part), child)


def _repeats(module: nn.Module) -> bool:
    """Whether the children of `module` are a stack of blocks."""
    members = dict(torch_private.children(module))
    weighted = [unwrap(m) for m in members.values() if any(True for _ in m.parameters())]
    if isinstance(module, nn.Sequential):
        alike = len({module_type(member) for member in members.values()}) == 1
        return alike and len(members) > 1
    numbered = all(part.isdigit() for part in members)
    # FSDP1 may have taken a block's parameters away, but not its children.
    composite = any(any(True for _ in member.children()) for member in members.values())
    return numbered and not has_forward(module) and bool(weighted or composite)


def _blocks(name: str, module: nn.Module) -> Iterator[str]:
    module = unwrap(module)
    if _repeats(module):
        yield from (block for block, _ in called_children(name, module))
    else:
        for part, child in torch_private.children(module):
            yield from _blocks(_join(name, part), child)


def _entry(outer: nn.Module) -> nn.Module:
    """Where a pass enters the model: below DDP, which jobs can bypass, and outside compilation."""
    inner = unwrap(outer)
    module: nn.Module | None = outer
    while module is not None and _wrapped(module) is not inner:
        module = _wrapped(module)
    return module if module is not None and torch_private.is_compiled(module) else inner


def _weights(
    walked: list[tuple[str, Any]], fsdp: dict[tuple[int, str], Any]
) -> tuple[list[Weight], list[Weight], dict[str, str]]:
    """The parameters, the buffers, and the further names of those that are tied."""
    flattened: dict[int, list[str]] = {}
    for owner, attribute in fsdp:
        flattened.setdefault(owner, []).append(attribute)
    parameters: list[Weight] = []
    buffers: list[Weight] = []
    first_names: dict[int, str] = {}
    aliases = {}
    for prefix, module in walked:
        own = torch_private.own_parameters(module)
        for found, table, attributes in (
            (parameters, own, dict.fromkeys([*flattened.get(id(module), ()), *own])),
            (buffers, torch_private.own_buffers(module), torch_private.own_buffers(module)),
        ):
            for attribute in attributes:
                sharded, tensor = fsdp.get((id(module), attribute)), table.get(attribute)
                if not sharded and (tensor is None or torch_private.is_flat_parameter(tensor)):
                    continue
                name = _join(prefix, attribute)
                first = first_names.setdefault(id(sharded or tensor), name)
                if first == name:
                    found.append(
                        Weight(name, module, attribute, module_type(module), table, sharded)
                    )
                else:
                    aliases[name] = first
    return parameters, buffers, aliases


def least_precise(*dtypes: torch.dtype | None) -> torch.dtype | None:
    """The least precise of the floating-point `dtypes`."""
    floats = {dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point}
    return max(floats, key=lambda dtype: torch.finfo(dtype).eps, default=None)


def inspect_model(
    key: str, outer: nn.Module, stage: Any, declared: Declared, launch: Launch
) -> Model:
    """Look through `outer`, whose names take the prefix `key`."""
    walked = list(_walk(key, outer))
    fsdp: dict[tuple[int, str], Any] = {}
    gathered: dict[nn.Module, set[int]] = {}
    for _, module in walked:
        for part in torch_private.fsdp1_parameters(module) or torch_private.fsdp2_parameters(
            module
        ):
            for owner, attribute in part.places():
                standing = fsdp.setdefault((id(owner), attribute), part)
                unit = module if isinstance(part, torch_private.Fsdp2Parameter) else module.module
                gathered.setdefault(unit, set()).add(id(standing))
    parameters, buffers, aliases = _weights(walked, fsdp)

    ddp = next((m for name, m in walked if isinstance(m, DistributedDataParallel)), None)
    engine = next((module for _, module in walked if zero.is_engine(module)), None)
    if engine is not None and declared.dp is None and engine.dp_world_size == launch.world_size:
        declared = replace(declared, dp=tuple(range(launch.world_size)))
    held = [weight.held() for weight in parameters]
    topology = find_topology(held, list(fsdp.values()), ddp, stage, declared, launch)
    wrappers = [module for _, module in walked if isinstance(module, DistributedDataParallel)]
    synced = {
        id(tensor)
        for wrapper in wrappers
        if wrapper.process_group.size() == topology.dp_size
        for name, tensor in (*wrapper.module.named_parameters(), *wrapper.module.named_buffers())
        if name not in wrapper.parameters_to_ignore
    }
    for weight, tensor in zip(parameters, held, strict=True):
        replicated = id(tensor) in synced or not (wrappers or fsdp)
        weight.topology = topology
        weight.layout = parameter_layout(weight, topology, declared, replicated)
    for weight in buffers:
        broadcast = ddp and ddp.broadcast_buffers and id(weight.held()) in synced
        known = topology.size == 1 or (broadcast and topology.size == topology.dp_size)
        weight.topology = topology
        weight.layout = topology.local.whole(topology.size or 1) if known else topology.local

    name = key or "model"
    paths = {module: path for path, module in outer.named_modules(prefix=key)}
    modules: dict[str, nn.Module] = {}
    seen = set()
    for path, module in walked:
        if path != key and path not in modules and id(unwrap(module)) not in seen:
            modules[path] = module
            seen.add(id(unwrap(module)))
    root = _entry(outer)
    modules = modules or {name: root}
    blocks = list(_blocks(key, outer)) or [child for child, _ in called_children(key, outer)]
    return Model(
        name=name,
        root=root,
        modules=modules,
        blocks=tuple(block for block in blocks or [name] if block in modules),
        parameters=tuple(parameters),
        buffers=tuple(buffers),
        aliases=aliases,
        wrapped_names={w.name: _join(paths.get(w.owner, ""), w.attribute) for w in parameters},
        units=tuple(
            (unit, tuple(weight for weight in parameters if id(weight.fsdp) in parts))
            for unit, parts in gathered.items()
        ),
        topology=topology,
        ddp=ddp,
        stage=stage,
        engine=engine,
        compute_dtype=least_precise(
            *(tensor.dtype for tensor in held), *(part.compute_dtype() for part in fsdp.values())
        ),
    )
