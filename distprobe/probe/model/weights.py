"""A model's parameters and buffers: this rank's part of each, and where that part lies."""

import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor, nn

from distprobe.format.errors import ConfigError
from distprobe.probe import torch_private
from distprobe.probe.model import megatron, zero
from distprobe.probe.model.layouts import (
    FlatRange,
    Layout,
    changed,
    chunk,
    dtensor_layout,
    flat_layout,
    is_dtensor,
    local_values,
)
from distprobe.probe.model.topology import Declared, Topology
from distprobe.probe.torch_private import Fsdp1Parameter, Fsdp2Parameter
from distprobe.stats import Region

Placed = tuple[Tensor, Layout]


@dataclass(eq=False)
class Weight:
    """A parameter or buffer. Its tensor is looked up each time, as jobs replace and drop them."""

    name: str
    # The key of its model.
    model: str
    owner: "weakref.ref[nn.Module]"
    attribute: str
    module_type: str
    is_buffer: bool
    sharded_as: Fsdp1Parameter | Fsdp2Parameter | None = None
    topology: Topology = field(init=False)
    # The layout of a plain tensor shaped like this rank's part.
    layout: Layout = field(init=False)
    # The elements that are up to date between steps, if the others arrive during the forward.
    current: FlatRange | None = None
    # What tells apart the DTensor that was last placed, and its layout.
    _last_placed: tuple[tuple[Any, ...], Layout] | None = field(init=False, default=None)

    @property
    def fsdp(self) -> Fsdp1Parameter | Fsdp2Parameter | None:
        sharded = self.sharded_as
        return sharded if sharded is not None and sharded.is_alive() else None

    def _flattened(self) -> Fsdp1Parameter | None:
        sharded = self.sharded_as
        return sharded if type(sharded) is Fsdp1Parameter and sharded.is_alive() else None

    def held(self) -> Any:
        """The tensor as an optimizer would hold it, or None if the job has dropped it."""
        if self.sharded_as is not None:
            try:
                return self.sharded_as.optimized()
            except ReferenceError:
                pass  # FSDP's own objects have gone
        if (owner := self.owner()) is None:
            return None
        return torch_private.own_tensor(owner, self.attribute, self.is_buffer)

    def is_saved(self) -> bool:
        """Whether the model's state dict has it."""
        owner = self.owner()
        return owner is not None and torch_private.is_persistent(owner, self.attribute)

    def leaf(self) -> Tensor | None:
        """The tensor at which the autograd graph ends. Under FSDP no optimizer holds it."""
        return self.held() if (fsdp := self.fsdp) is None else fsdp.leaf()

    def trainable(self) -> bool:
        return bool(getattr(self.held(), "requires_grad", False))

    def differentiated(self) -> Tensor | None:
        """The tensor that backward makes a gradient for: under FSDP, the unsharded one."""
        if self._flattened():
            return getattr(self.owner(), self.attribute, None)
        return self.leaf()

    def value(self) -> Placed | None:
        tensor = fsdp.value() if (fsdp := self._flattened()) else self.held()
        if tensor is not None and (part := self.current) is not None:
            values = tensor.detach().view(-1).narrow(0, part.start, part.length)
            return values, flat_layout(self.layout, tuple(tensor.shape), part)
        if zero.is_partitioned(tensor):
            tensor = zero.partition(tensor)
        return None if tensor is None or nn.parameter.is_lazy(tensor) else self.place(tensor)

    def gradient(self) -> Placed | None:
        if fsdp := self._flattened():
            gradient = fsdp.gradient()
        elif (gradient := getattr(held := self.held(), "main_grad", None)) is None:
            gradient = None if held is None else held.grad
        return None if gradient is None else self.place(gradient)

    def place(self, tensor: Tensor) -> Placed:
        """A tensor that is laid out like this one, as its local values and their layout."""
        if type(tensor) is Tensor or type(tensor) is nn.Parameter:
            return tensor, self.layout
        if not is_dtensor(tensor):
            return local_values(tensor), self.layout
        sharded: Any = tensor
        local = torch_private.local_tensor(sharded)
        key = weakref.ref(sharded.device_mesh), sharded.placements, sharded.shape, local.shape
        if self._last_placed is None or self._last_placed[0] != key:
            self._last_placed = key, self._sharded_layout(sharded)
        return local if type(local) is Tensor else local_values(tensor), self._last_placed[1]

    def _sharded_layout(self, tensor: Any) -> Layout:
        topology, mesh_size = self.topology, tensor.device_mesh.size()
        # What a tensor-parallel plan leaves whole, FSDP shards alike on each of the plan's ranks.
        whole_under_tp = self.fsdp is not None and mesh_size == topology.dp_size
        if topology.size and (mesh_size == topology.size or whole_under_tp or self.fsdp is None):
            return dtensor_layout(tensor, topology.local, topology.size // mesh_size)
        return topology.local

    def place_state(self, state: Tensor, held: Any) -> Placed | None:
        """Its part of one of the state tensors that the optimizer keeps for `held`."""
        if (fsdp := self._flattened()) and torch_private.is_flat_parameter(held):
            part = fsdp.cut(state)
            return None if part is None else (part, self.layout)
        if is_dtensor(state) or (state.shape == held.shape and not is_dtensor(held)):
            return self.place(state)
        return state, self.topology.local

    def place_local(self, gradient: Tensor, reduce_scale: float | None) -> Placed:
        """This rank's unreduced gradient, hashed at its place in the whole parameter."""
        topology = self.topology
        split = topology.tp_size > 1 or megatron.is_expert(self.held())
        if is_dtensor(gradient):
            layout = dtensor_layout(gradient, topology.local)
        elif self.fsdp is None and split and self.layout.region is not None:
            layout = changed(self.layout, n_replicas=1)
        else:
            layout = topology.local.whole(topology.tp_size)
        copies = 1 if layout.layout == "partial" else layout.n_replicas
        if layout.layout == "partial" and reduce_scale is not None:
            reduce_scale *= layout.reduce_scale or 1.0
        layout = changed(layout, layout="local", n_replicas=copies, reduce_scale=reduce_scale)
        return local_values(gradient), layout


def _flat_layout(fsdp: Fsdp1Parameter, topology: Topology) -> Layout:
    sharding, replicating = fsdp.groups()
    shape = fsdp.shape()
    layout = replace(
        topology.local.whole(replicating.size() if replicating else 1),
        global_shape=shape,
        region=Region((math.prod(shape),), ((fsdp.span(),),)),
    )
    return replace(layout, shard=sharding.rank(), n_shards=sharding.size()) if sharding else layout


def _split_layout(
    weight: Weight, dim: int, stride: int, size: int | None, topology: Topology
) -> Layout:
    """A parameter that the trainer cut along `dim`, one piece for each tensor-parallel rank."""
    local = tuple(weight.held().shape)
    if not -len(local) <= dim < len(local):
        raise ConfigError(f"{weight.name} has shape {list(local)}, so no dimension {dim} to shard")
    shape, spans = list(local), [((0, length),) for length in local]
    shape[dim] = local[dim] * topology.tp_size if size is None else size
    spans[dim] = chunk(((0, shape[dim]),), topology.tp_size, topology.tp_rank, stride)  # type: ignore[assignment]
    if (expected := sum(length for _, length in spans[dim])) != local[dim]:
        raise ConfigError(
            f"{weight.name} has {local[dim]} along dimension {dim} on this rank, but torch.chunk "
            f"of {shape[dim]} into {topology.tp_size} gives it {expected}; check shard_dims"
        )
    return replace(
        topology.local.whole(topology.dp_size or 1),
        global_shape=tuple(shape),
        region=Region(tuple(shape), tuple(spans)),
        shard=topology.tp_rank,
        n_shards=topology.tp_size,
    )


def parameter_layout(
    weight: Weight, topology: Topology, declared: Declared, synced: bool
) -> Layout:
    """The layout of a parameter that is no DTensor. `synced`: data parallelism replicates it."""
    if isinstance(weight.fsdp, Fsdp1Parameter):
        return _flat_layout(weight.fsdp, topology) if topology.tp_size == 1 else topology.local
    held = weight.held()
    if zero.is_partitioned(held):
        return zero.partition_layout(held, topology.local)
    if megatron.is_expert(held) and not is_dtensor(held):
        return megatron.expert_layout(held, topology.local)
    if topology.size is None or not (synced or topology.size == topology.tp_size):
        return topology.local
    if topology.tp_size > 1 and not is_dtensor(held):
        for pattern, dim, size in declared.shard_dims:
            if pattern.covers(weight.name):
                return _split_layout(weight, dim, 1, size, topology)
        if getattr(held, "tensor_model_parallel", False):
            stride = getattr(held, "partition_stride", 1)
            return _split_layout(weight, getattr(held, "partition_dim", 0), stride, None, topology)
    return topology.local.whole(topology.size)
