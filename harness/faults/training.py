"""A job's settings, and the ordinary training loop that one rank runs for it."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler

import distprobe
from harness.faults.tasks import MLP, Task

WORLD_SIZE = 4
BATCH = 8
_TP_PLAN = {
    **{name: ColwiseParallel() for name in ("q", "k", "v", "mlp.0")},
    **{name: RowwiseParallel() for name in ("out", "mlp.2")},
}
_MESHES = {"fsdp": (4, 1), "hsdp": (2, 2), "tp": (1, 4), "fsdp_tp": (2, 2)}


@dataclass(frozen=True)
class Expected:
    """What the first finding must say, worked out from the fault and from docs/diagnose.md."""

    rule: str
    # A range only where the step depends on how training goes.
    step: int | range
    # Empty where no rank can be named, as for a gradient that has been reduced.
    ranks: tuple[int, ...]
    # The tensor's kind of row and its name, or None for both where no tensor can be named.
    kind: str | None
    name: str | None


@dataclass(frozen=True)
class Job:
    task: Task = MLP
    expected: Expected | None = None
    # Each is called with the trainer: before the model is wrapped, and before the first step.
    prepare: Callable = lambda trainer: None
    plant: Callable = lambda trainer: None
    layout: str = "ddp"
    # Whether DDP must allow for parameters that get no gradient.
    unused: bool = False
    steps: int = 14
    optimizer: Callable = torch.optim.AdamW
    lr: float = 3e-3
    schedule: Callable[[int], float] = lambda step: 1.0
    autocast: torch.dtype | None = None
    loss_scale: float | None = None
    accumulate: int = 1
    clip: float | None = None
    # The steps in an epoch, if the data is finite.
    epoch: int | None = None
    # With this, a first attempt saves after so many steps and runs `overlap` more. Then a second
    # attempt resumes.
    resume_at: int | None = None
    overlap: int = 0
    # Whether a rank dies, so that the job needs processes of its own.
    fatal: bool = False
    attach: dict = field(default_factory=dict)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())


class Trainer:
    """One rank's part in one attempt. A fault replaces its attributes or hooks its model."""

    def __init__(self, job, folder, attempt):
        self.job, self.folder, self.attempt = job, folder, attempt
        self.rank = self.dp_rank = dist.get_rank()
        self.dp_size = WORLD_SIZE
        self.step = job.resume_at if attempt else 0
        self.loss, self.before_step = cross_entropy, lambda: None
        torch.manual_seed(self.rank if job.layout == "pipeline" else 0)
        self.module = job.task.build()
        job.prepare(self)
        self.model = self.forward = self._wrap()
        self.optimizer = job.optimizer(self.module.parameters(), lr=job.lr)
        self.zero_grad = self.module.zero_grad
        self.scaler = torch.amp.GradScaler("cpu", job.loss_scale or 1, enabled=bool(job.loss_scale))
        self.restores = {"model": self.module, "optimizer": self.optimizer}
        torch.manual_seed(100 + self.dp_rank)

    def _wrap(self):
        layout, module = self.job.layout, self.module
        if layout == "ddp":
            return DistributedDataParallel(module, find_unused_parameters=self.job.unused)
        if layout == "pipeline":
            self.dp_rank, self.dp_size = 0, 1
            stage = PipelineStage(module, self.rank, WORLD_SIZE, torch.device("cpu"))
            self.pipeline = ScheduleGPipe(stage, 2, cross_entropy)
            return module
        mesh = _mesh(_MESHES[layout])
        if "tp" in layout:
            self.dp_rank, self.dp_size = mesh["outer"].get_local_rank(), mesh["outer"].size()
            for block in module.blocks:
                parallelize_module(block, mesh["inner"], _TP_PLAN)
        if layout != "tp":
            for unit in (*getattr(module, "blocks", ()), module):
                fully_shard(unit, mesh=mesh if layout == "hsdp" else mesh["outer"])
                # In torch 2.8, gloo sums when it is asked to average.
                unit.set_force_sum_reduction_for_comms(True)
        return module

    def batch(self, step, micro):
        job = self.job
        if job.epoch is None:
            seed = (step * job.accumulate + micro) * WORLD_SIZE + self.dp_rank
            return job.task.sample(torch.Generator().manual_seed(seed), BATCH)
        data = job.task.sample(torch.Generator().manual_seed(0), job.epoch * BATCH * self.dp_size)
        sampler = DistributedSampler(data[0], self.dp_size, self.dp_rank)
        sampler.set_epoch(step // job.epoch)
        chosen = list(sampler)[step % job.epoch * BATCH :][:BATCH]
        return tuple(tensor[chosen] for tensor in data)

    def syncing(self, micro):
        waits = micro < self.job.accumulate - 1 and self.job.layout == "ddp"
        return self.model.no_sync() if waits else contextlib.nullcontext()

    def save(self, path):
        if self.rank == 0:
            state = {"model": self.module.state_dict(), "optimizer": self.optimizer.state_dict()}
            torch.save(state, path)

    def _backward(self, probe):
        job = self.job
        for micro in range(job.accumulate):
            *inputs, labels = self.batch(self.step, micro)
            if job.layout == "pipeline":
                last = self.rank == WORLD_SIZE - 1
                self.pipeline.step(*inputs[: self.rank == 0], target=labels if last else None)
                continue
            with self.syncing(micro):
                with torch.autocast("cpu", job.autocast, enabled=job.autocast is not None):
                    loss = self.loss(self.forward(*inputs), labels)
                self.scaler.scale(loss / job.accumulate).backward()
            probe.log("loss", loss)

    def train(self, **attach):
        job, path = self.job, self.folder / "checkpoint.pt"
        for key, holder in self.restores.items() if self.attempt else ():
            holder.load_state_dict(torch.load(path)[key])
        first_of_two = job.resume_at and not self.attempt
        end = job.resume_at + job.overlap if first_of_two else job.steps
        keys = {"probes": "health", "start_step": self.step, **attach, **job.attach}
        keys |= {"run_dir": self.folder, "merge": False, "on_error": "raise"}
        with distprobe.attach(self.model, self.optimizer, **keys) as probe:
            for self.step in range(self.step, end):  # noqa: B020
                for group in self.optimizer.param_groups:
                    group["lr"] = job.lr * job.schedule(self.step)
                self.before_step()
                self._backward(probe)
                if job.clip:
                    self.scaler.unscale_(self.optimizer)
                    torch.nn.utils.clip_grad_norm_(self.module.parameters(), job.clip)
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.zero_grad()
                if self.step + 1 == job.resume_at:
                    self.save(path)
                    probe.checkpoint(path)


_meshes = {}


def _mesh(shape):
    if shape not in _meshes:
        _meshes[shape] = init_device_mesh("cpu", shape, mesh_dim_names=("outer", "inner"))
    return _meshes[shape]


def train(job, folder, **attach):
    """Run this rank's part of `job`, capturing into `folder`."""
    for attempt in range(2 if job.resume_at else 1):
        trainer = Trainer(job, folder, attempt)
        job.plant(trainer)
        trainer.train(**attach)
        dist.barrier()
