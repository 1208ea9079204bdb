"""Faults in how ranks share the work. Each job has two ranks."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.parallel import DistributedDataParallel

from harness.corpus.case import case
from harness.corpus.loops import adamw, classify, fit, update, windows
from harness.corpus.models import WIDTH, mlp
from harness.corpus.samples import CLASSES, FEATURES, point_batches


def average(weights):
    for weight in weights:
        dist.all_reduce(weight.grad)
        weight.grad /= 2


def gather(x):
    """Both ranks' rows, with gradients."""
    pieces = [x if rank == dist.get_rank() else torch.zeros_like(x) for rank in range(2)]
    return all_reduce(torch.cat(pieces))


def clip(weights, norm, limit):
    for weight in weights:
        weight.grad *= (limit / norm).clamp(max=1)


def squared_norm(weights):
    return sum(weight.grad.square().sum() for weight in weights)


class Split(nn.Module):
    """A shared stem, norm and head around a layer of which each rank holds its own part."""

    def __init__(self):
        super().__init__()
        self.stem, self.norm = nn.Linear(FEATURES, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, CLASSES)
        self.shared = list(self.parameters())
        torch.manual_seed(1 + dist.get_rank())
        self.expert = nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH))

    def mix(self, x):
        return all_reduce(self.expert(gather(x))).chunk(2)[dist.get_rank()]

    def forward(self, x):
        x = self.stem(x)
        return self.head(x + self.mix(self.norm(x)))


@case("huggingface/trl/issues/7245", world_size=2, rule="unsynced_grads")
def ddp_bypassed(faulty):
    """The loss is computed on the unwrapped model, so DDP never averages the gradients."""
    wrapped = DistributedDataParallel(mlp())
    return fit(wrapped.module if faulty else wrapped, point_batches())


@case("pytorch/pytorch/issues/104336", world_size=2, step=6, rule="unsynced_grads")
def ddp_hooks_lost(faulty):
    """Moving the model away and back drops DDP's hooks, so gradients are no longer averaged."""
    model = DistributedDataParallel(mlp())
    optimizer = adamw(model)
    fit(model, point_batches(6), optimizer=optimizer)
    if faulty:
        # A change of dtype drops the hooks as a change of device does.
        model.double().float()
    return fit(model, point_batches(8, seed=3), optimizer=optimizer)


@case("NVIDIA/Megatron-LM/issues/1446", world_size=2, tensor="norm", rule="replica_drift")
def norm_not_summed(faulty):
    """The norm is left out of the gradient sum, so each rank updates it from its own tokens
    only."""
    model = Split()
    optimizer = adamw(model)
    for batch in point_batches(12):
        (classify(model, batch) / 2).backward()
        for module in (model.stem, model.head) if faulty else (model.stem, model.head, model.norm):
            for weight in module.parameters():
                dist.all_reduce(weight.grad)
        update(optimizer)
    return model


@case("microsoft/DeepSpeed/pull/1801", world_size=2, tensor="norm", rule="replica_drift")
def clipped_on_one_rank(faulty):
    """The replicated norm's gradient is clipped on the first rank only, so its replicas drift."""
    model = Split()
    optimizer = adamw(model)
    for batch in point_batches(12):
        (classify(model, batch) / 2).backward()
        for weight in model.shared:
            dist.all_reduce(weight.grad)
        total = all_reduce(squared_norm(model.expert.parameters())) + squared_norm(model.shared)
        skipped = faulty and dist.get_rank() > 0
        named = model.named_parameters()
        clip([p for name, p in named if not (skipped and "norm" in name)], total.sqrt(), 0.5)
        update(optimizer)
    return model


@case(
    "deepspeedai/DeepSpeed/pull/7985",
    world_size=2,
    rule="replica_drift",
    says="gradient is not the same",
)
def last_microbatch_not_reduced(faulty):
    """Gradients are averaged before the last micro-batch is added, so the ranks' gradients
    differ."""
    model = mlp()
    optimizer = adamw(model)
    for window in windows(point_batches(30), 3):
        for index, batch in enumerate(window):
            (classify(model, batch) / 3).backward()
            if index == (1 if faulty else 2):
                average(model.parameters())
        update(optimizer)
    return model


@case("NVIDIA/Megatron-LM/pull/7165", world_size=2, tensor="expert")
def expert_gradient_scale(faulty):
    """The experts' gradients are not divided by the number of ranks, so they are twice too
    large."""
    model = Split()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in point_batches(12):
        classify(model, batch).backward()
        average(model.shared)
        if not faulty:
            for weight in model.expert.parameters():
                weight.grad /= 2
        update(optimizer)
    return model


@case("NVIDIA/Megatron-LM/pull/5916", world_size=2)
def clip_norm_omits_experts(faulty):
    """The norm for clipping leaves out one rank's experts, so gradients are clipped too little."""
    model = Split()
    optimizer = torch.optim.SGD(model.parameters(), 0.2)
    for batch in point_batches(12):
        (classify(model, batch) / 2).backward()
        for weight in model.shared:
            dist.all_reduce(weight.grad)
        counted = not faulty or dist.get_rank() == 0
        experts = all_reduce(counted * squared_norm(model.expert.parameters()))
        clip(model.parameters(), (experts + squared_norm(model.shared)).sqrt(), 0.5)
        update(optimizer)
    return model


@case("pytorch/pytorch/issues/84803", world_size=2, step=7, ranks=(1,), rule="empty_batch")
def transfer_of_zeros(faulty):
    """A copy between devices delivers zeros, so one rank trains on an empty batch from step 7."""

    def transferred():
        for step, (x, y) in enumerate(point_batches(14)):
            lost = faulty and step >= 7 and dist.get_rank() == 1
            yield torch.zeros_like(x) if lost else x.clone(), y

    return fit(DistributedDataParallel(mlp()), transferred())


@case("mlfoundations/open_clip/issues/616", world_size=2, rule="wrong_gradient", says="gathered")
def gather_without_gradient(faulty):
    """all_gather passes no gradient, so the contrastive loss's gradient is half of what it
    should be."""

    def spliced(x):
        pieces = [torch.empty_like(x) for _ in range(2)]
        dist.all_gather(pieces, x.detach().contiguous())
        pieces[dist.get_rank()] = x
        return torch.cat(pieces)

    def loss(model, batch):
        views = batch[0] + 0.3 * torch.randn(2, *batch[0].shape)
        a, b = map(spliced if faulty else gather, F.normalize(model(views), dim=-1))
        return F.cross_entropy(a @ b.T / 0.1, torch.arange(len(a)))

    model = DistributedDataParallel(mlp(8))
    return fit(model, point_batches(12), loss, torch.optim.SGD(model.parameters(), 0.05))


@case("pytorch/pytorch/issues/112152", world_size=2, rule="unsynced_grads")
def ddp_unused_branch(faulty):
    """DDP waits for the gradient of a module that is not used, so it never averages the others."""

    class Branched(nn.Module):
        def __init__(self):
            super().__init__()
            self.spare, self.used = nn.Linear(FEATURES, FEATURES), mlp()
            self.spare.requires_grad_(faulty)

        def forward(self, x):
            return self.used(x)

    # As in the report there is one step, since DDP raises an error at the second.
    return fit(DistributedDataParallel(Branched()), point_batches(1))
