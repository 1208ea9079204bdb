"""Applies DDP, FSDP2, HSDP or tensor parallelism to a model, at any world size."""

from dataclasses import dataclass

import numpy as np
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from distprobe.format.errors import ConfigError
from distprobe.format.wording import count
from distprobe.workload.config import Layout
from distprobe.workload.model.gpt import GPT
from distprobe.workload.world import World


@dataclass(frozen=True)
class MeshShape:
    """The ranks as `replicas` x `shards` x `tp`. Those along `tp` share their data."""

    layout: Layout
    replicas: int = 1
    shards: int = 1
    tp: int = 1

    @property
    def dp_size(self) -> int:
        return self.replicas * self.shards

    def local_batch(self, rows: np.ndarray, rank: int) -> np.ndarray:
        """A rank's part of a global batch. The parts differ in size by one at most."""
        return np.array_split(rows, self.dp_size)[rank // self.tp]

    def __str__(self) -> str:
        size = self.dp_size * self.tp
        parts = {
            "hsdp": f" (replicas x shards = {self.replicas} x {self.shards})",
            "fsdp_tp": f" (shards x tp = {self.shards} x {self.tp})",
        }
        return f"{self.layout} on {count(size, 'rank')}{parts.get(self.layout, '')}"


def plan_mesh(layout: Layout, size: int) -> MeshShape:
    factor = next((n for n in range(2, size) if size % n == 0), 1)
    pair = 1 if size % 2 else 2
    return {
        "ddp": MeshShape(layout, replicas=size),
        "fsdp": MeshShape(layout, shards=size),
        "hsdp": MeshShape(layout, replicas=factor, shards=size // factor),
        "tp": MeshShape(layout, tp=size),
        "fsdp_tp": MeshShape(layout, shards=size // pair, tp=pair),
    }[layout]


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost repeated modules, or the root's children if nothing repeats."""
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        kinds = [type(child) for child in module.children()]
        repeats = isinstance(module, nn.Sequential) and len(set(kinds)) == 1 < len(kinds)
        inside = any(name.startswith(f"{block}.") or name == block for block in blocks)
        if (repeats or isinstance(module, nn.ModuleList)) and not inside:
            blocks |= {f"{name}.{n}".lstrip("."): child for n, child in module.named_children()}
    return blocks or dict(model.named_children())


def _split_tensors(model: nn.Module, mesh: DeviceMesh, world: World) -> None:
    if not isinstance(model, GPT):
        raise ConfigError("tensor parallelism is for the built-in GPT; use ddp, fsdp or hsdp")
    # The hidden activations stay DTensors, which know their sizes when the split is uneven.
    plan = {"mlp.up": ColwiseParallel(use_local_output=False), "mlp.down": RowwiseParallel()}
    if model.sizes.n_heads % mesh.size():
        world.say(
            f"{model.sizes.n_heads} heads do not divide among {mesh.size()} ranks: "
            "attention stays whole, and only the MLPs are split"
        )
    else:
        plan |= {f"attn.{name}": ColwiseParallel() for name in "qkv"}
        plan["attn.out"] = RowwiseParallel()
    for block in model.layers:
        parallelize_module(block, mesh, plan)


def _shard(model: nn.Module, mesh: DeviceMesh) -> None:
    blocks = [block for name, block in find_blocks(model).items() if "." in name]
    try:
        for module in [*blocks, model]:
            sharded = fully_shard(module, mesh=mesh)
            if mesh.device_type == "cpu":
                # In torch 2.8 gloo takes a request to average for one to sum.
                sharded.set_force_sum_reduction_for_comms(True)
    except NotImplementedError as error:
        raise ConfigError(f"{error}; change the number of ranks, model.dim or parallel") from None


def parallelize(model: nn.Module, mesh_shape: MeshShape, world: World) -> nn.Module:
    """Shard or replicate `model` in place, and return the module to call."""
    model.to(world.device)
    if mesh_shape.layout == "ddp":
        trains = any(parameter.requires_grad for parameter in model.parameters())
        return DistributedDataParallel(model) if trains and world.size > 1 else model
    sizes = {
        "fsdp": {"shard": mesh_shape.shards},
        "hsdp": {"replicate": mesh_shape.replicas, "shard": mesh_shape.shards},
        "tp": {"tp": mesh_shape.tp},
        "fsdp_tp": {"shard": mesh_shape.shards, "tp": mesh_shape.tp},
    }[mesh_shape.layout]
    mesh = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    if "tp" in sizes:
        _split_tensors(model, mesh["tp"], world)
    if "shard" in sizes:
        _shard(model, mesh["shard"] if "tp" in sizes else mesh)
    return model
