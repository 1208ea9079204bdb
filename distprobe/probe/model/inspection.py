"""A model as the probes see it: its modules, parameters and buffers under their real names."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from distprobe.format.selection import Selection
from distprobe.probe import torch_private
from distprobe.probe.launch import Launch
from distprobe.probe.model import megatron, zero
from distprobe.probe.model.layouts import Layout, dtensor_layout, is_dtensor
from distprobe.probe.model.topology import Declared, Topology, find_topology
from distprobe.probe.model.weights import Weight, parameter_layout
from distprobe.probe.model.wrappers import (
    called_children,
    entry,
    has_forward,
    join_name,
    module_type,
    unwrap,
    walk,
)


@dataclass(frozen=True, eq=False)
class Model:
    """One of the job's models. It holds nothing of the job alive, so its parts can become None."""

    # The prefix of its names, which is empty for a job's only model.
    key: str
    # What its input rows are called, and its own output if it has no children.
    name: str
    # Its class, and the name of the class that the user wrote.
    kind: type
    type_name: str
    # The outermost module of each name: hooks there stay out of a compiled block.
    modules: Mapping[str, nn.Module]
    # What the module probes take when no pattern is given.
    blocks: tuple[str, ...]
    parameters: tuple[Weight, ...]
    buffers: tuple[Weight, ...]
    aliases: dict[str, str]
    # Each parameter's name as the job's own wrappers give it.
    wrapped_names: dict[str, str]
    # FSDP's units, each with the parameters that it gathers.
    units: tuple[tuple["weakref.ref[nn.Module]", tuple[Weight, ...]], ...]
    topology: Topology
    compute_dtype: torch.dtype | None
    # The objects behind the properties below, by the property's name.
    _parts: Mapping[str, Any]
    # All its modules, and what `torch_private.structure` said of them at the inspection.
    _walked: tuple[Callable[[], Any], ...]
    _structure: list[Any]

    @property
    def inner(self) -> nn.Module | None:
        """The model without its wrappers."""
        return self._parts.get("inner")

    @property
    def outermost(self) -> nn.Module | None:
        return self._parts.get("outermost", self.inner)

    @property
    def root(self) -> nn.Module | None:
        """The module at which a forward pass enters the model."""
        return self._parts.get("root", self.inner)

    @property
    def ddp(self) -> Any:
        return self._parts.get("ddp")

    @property
    def stage(self) -> Any:
        """The pipeline stage that runs it."""
        return self._parts.get("stage")

    @property
    def is_gone(self) -> bool:
        return self.inner is None

    @property
    def training(self) -> bool:
        return bool(getattr(self.root, "training", False))

    def has_changed(self) -> bool:
        """Whether a module or tensor has come, gone or been cast since the inspection."""
        modules = [reference() for reference in self._walked]
        if any(module is None for module in modules):
            return True
        return torch_private.structure(modules, with_tensors=not self.units) != self._structure

    def has_backward_hooks(self) -> bool:
        modules = [reference() for reference in self._walked]
        return torch_private.has_backward_hooks(m for m in modules if m is not None)

    def batch_layout(self, tensor: Any) -> Layout:
        """The layout of a tensor that depends on the batch. Each data-parallel rank has its own."""
        if is_dtensor(tensor) and tensor.device_mesh.size() == self.topology.size:
            return dtensor_layout(tensor, self.topology.local)
        return self.topology.local

    def names(self, target: str) -> list[str]:
        """Every name that a probe of this target could take."""
        if target == "module":
            return [name for name, module in self.modules.items() if has_forward(module)]
        weights = {"parameter": self.parameters, "buffer": self.buffers}.get(target)
        return [self.name] if weights is None else [weight.name for weight in weights]

    def chosen(self, selection: Selection) -> list[str]:
        """The names that `selection` takes. Patterns do not apply to inputs or to timing."""
        if selection.target in ("input", "step"):
            return [self.name]
        # A reference check is cheap to read however many modules it covers.
        by_default = selection.target == "module" and not selection.include
        by_default = by_default and selection.probe not in ("reference", "operators")
        names = self.blocks if by_default else self.names(selection.target)
        taken = {name for name in names if selection.takes(name)}
        if selection.include:
            taken |= {name for alias, name in self.aliases.items() if selection.takes(alias)}
        return [name for name in names if name in taken]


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
            yield from _blocks(join_name(name, part), child)


def _weights(
    key: str, walked: list[tuple[str, Any]], fsdp: dict[tuple[int, str], Any]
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
                name = join_name(prefix, attribute)
                first = first_names.setdefault(id(sharded or tensor), name)
                if first == name:
                    place = (weakref.ref(module), attribute, module_type(module))
                    found.append(Weight(name, key, *place, found is buffers, sharded))
                else:
                    aliases[name] = first
    return parameters, buffers, aliases


@cache
def _epsilon(dtype: torch.dtype) -> float:
    # torch has no figures for the 4-bit floats, which have one bit of mantissa.
    return 0.5 if "float4" in str(dtype) else torch.finfo(dtype).eps


def least_precise(*dtypes: torch.dtype | None) -> torch.dtype | None:
    """The least precise of the floating-point `dtypes`."""
    floats = {dtype for dtype in dtypes if dtype is not None and dtype.is_floating_point}
    return max(floats, key=_epsilon, default=None)


def inspect_model(
    key: str, outer: nn.Module, stage: Any, declared: Declared, launch: Launch
) -> Model:
    """Look through `outer`, whose names take the prefix `key`."""
    walked: list[tuple[str, Any]] = list(walk(key, outer))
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
    parameters, buffers, aliases = _weights(key, walked, fsdp)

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
    current = megatron.current_ranges(module for _, module in walked)
    for weight, tensor in zip(parameters, held, strict=True):
        weight.current = current.get(id(tensor))
        replicated = id(tensor) in synced or not (wrappers or fsdp)
        weight.topology = topology
        weight.layout = parameter_layout(weight, topology, declared, replicated)
    for weight in buffers:
        broadcast = ddp and ddp.broadcast_buffers and id(weight.held()) in synced
        known = topology.size == 1 or (broadcast and topology.size == topology.dp_size)
        weight.topology = topology
        weight.layout = topology.local.whole(topology.size or 1) if known else topology.local

    name = key or "model"
    paths: dict[Any, str] = {module: path for path, module in outer.named_modules(prefix=key)}
    modules: dict[str, nn.Module] = {}
    seen = set()
    for path, module in walked:
        if path != key and path not in modules and id(unwrap(module)) not in seen:
            modules[path] = module
            seen.add(id(unwrap(module)))
    root = entry(outer)
    modules = modules or {name: root}
    blocks = list(_blocks(key, outer)) or [child for child, _ in called_children(key, outer)]
    distinct = list(dict.fromkeys(module for _, module in walked))
    parts: dict[str, Any] = {"inner": unwrap(outer), "outermost": outer, "root": root}
    parts |= {"ddp": ddp, "stage": stage}
    return Model(
        key=key,
        name=name,
        kind=type(unwrap(outer)),
        type_name=module_type(outer),
        modules=weakref.WeakValueDictionary(modules),
        blocks=tuple(block for block in blocks or [name] if block in modules),
        parameters=tuple(parameters),
        buffers=tuple(buffers),
        aliases=aliases,
        wrapped_names={
            w.name: join_name(paths.get(w.owner(), ""), w.attribute) for w in parameters
        },
        units=tuple(
            (weakref.ref(unit), tuple(weight for weight in parameters if id(weight.fsdp) in own))
            for unit, own in gathered.items()
        ),
        topology=topology,
        compute_dtype=least_precise(
            *(tensor.dtype for tensor in held), *(part.compute_dtype() for part in fsdp.values())
        ),
        _parts=weakref.WeakValueDictionary({k: v for k, v in parts.items() if v is not None}),
        _walked=tuple(map(weakref.ref, distinct)),
        # FSDP puts other tensors in place of the parameters for each pass.
        _structure=torch_private.structure(distinct, with_tensors=not gathered),
    )
