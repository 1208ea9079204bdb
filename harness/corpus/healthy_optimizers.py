"""Healthy jobs whose optimizers, frozen parts or ranks could be mistaken for a fault."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint

from harness.corpus.case import healthy
from harness.corpus.loops import adamw, classify, epochs, evaluate, fit, next_token, update, windows
from harness.corpus.models import Block, Decoder, LoRA, mlp
from harness.corpus.optimizer import warm_up_and_decay
from harness.corpus.samples import IGNORE, loader, point_batches, points, text_batches
from harness.corpus.state import pretrained


def trained_decoder(**options):
    model = Decoder(**options)
    model.load_state_dict(pretrained())
    return model


@healthy()
def sharpness_aware():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    for batch in point_batches(20):
        classify(model, batch).backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        before = {weight: weight.detach().clone() for weight in model.parameters()}
        for weight in before:
            weight.data += 0.05 * weight.grad / norm
        optimizer.zero_grad()
        classify(model, batch).backward()
        for weight, value in before.items():
            weight.data.copy_(value)
        update(optimizer)


@healthy()
def lora_with_checkpointing():
    class Recomputed(Block):
        def forward(self, x, mask):
            return checkpoint(super().forward, x, mask, use_reentrant=False)

    model = trained_decoder(dropout=0.1, blocks=(Recomputed, Recomputed)).requires_grad_(False)
    for block in model.blocks:
        block.qkv = LoRA(block.qkv)
    optimizer = adamw(model)
    fit(model, text_batches(20), next_token, optimizer, warm_up_and_decay(optimizer, 3, 20))


@healthy()
def frozen_batchnorm():
    model = mlp(dropout=0.1, norm=nn.BatchNorm1d)
    with torch.no_grad():
        for x, _ in point_batches(20, seed=4):
            model(x)
    model.norm.requires_grad_(False)
    optimizer = adamw(model)
    for _ in range(3):
        model.train().norm.eval()
        fit(model, point_batches(8, seed=int(torch.randint(99, ()))), optimizer=optimizer)
        evaluate(model, point_batches(2, seed=100))


@healthy()
def linear_probe():
    model = trained_decoder(dropout=0.1).requires_grad_(False).eval()
    model.head = nn.Linear(model.head.in_features, model.head.out_features)
    fit(model, text_batches(20), next_token)


@healthy()
def biases_only():
    model = trained_decoder()
    for name, weight in model.named_parameters():
        weight.requires_grad_(name.endswith("bias"))
    fit(model, text_batches(), next_token)


@healthy()
def zero_initialised_residuals():
    model = Decoder()
    for block in model.blocks:
        nn.init.zeros_(block.out.weight)
        nn.init.zeros_(block.mlp[2].weight)
    fit(model, text_batches(24), next_token)


@healthy()
def decay_to_zero():
    model = Decoder()
    optimizer = adamw(model)
    scheduler = warm_up_and_decay(optimizer, 4, 29)
    fit(model, text_batches(30), next_token, optimizer, scheduler, clip=1.0)


@healthy()
def warm_restarts():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, nesterov=True)
    scheduler = lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 12)
    fit(model, point_batches(36), optimizer=optimizer, scheduler=scheduler)


@healthy()
def cosine_by_epoch():
    model, batches = mlp(dropout=0.1, norm=nn.BatchNorm1d), point_batches(8)
    optimizer = adamw(model)
    scheduler = lr_scheduler.CosineAnnealingLR(optimizer, 5)
    for _ in range(5):
        fit(model.train(), batches, optimizer=optimizer)
        evaluate(model, point_batches(2, seed=5))
        scheduler.step()


@healthy()
def layerwise_decay():
    model = Decoder(blocks=[Block] * 6)
    layers = [model.head, model.norm, *reversed(model.blocks), model.embed]
    groups = [{"params": x.parameters(), "lr": 3e-3 * 0.65**i} for i, x in enumerate(layers)]
    fit(model, text_batches(12), next_token, torch.optim.AdamW(groups))


@healthy()
def muon_and_adamw():
    model = Decoder()
    matrices = {weight for weight in model.blocks.parameters() if weight.ndim == 2}
    muon = torch.optim.Muon([p for p in model.parameters() if p in matrices], 0.02)
    adam = torch.optim.AdamW([p for p in model.parameters() if p not in matrices], 3e-3)
    for batch in text_batches():
        next_token(model, batch).backward()
        update(muon)
        update(adam)


@healthy()
def lbfgs():
    model, batch = mlp(), points(128).tensors
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = classify(model, batch)
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)


@healthy()
def accumulation_by_tokens_in_float16():
    model = Decoder(dropout=0.1)
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu", 2.0**20)
    for window in windows(text_batches(44), 3):
        tokens = sum((batch["labels"][:, 1:] != IGNORE).sum() for batch in window)
        for batch in window:
            with torch.autocast("cpu", torch.float16):
                loss = next_token(model, batch, "sum") / tokens
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@healthy(world_size=2)
def local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model, (alone, _) = DistributedDataParallel(mlp()), dist.new_subgroups(1)
    model.register_comm_hook(hook.PostLocalSGDState(None, alone, 4), hook.post_localSGD_hook)
    inner = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = PostLocalSGDOptimizer(inner, PeriodicModelAverager(period=4, warmup_steps=4))
    fit(model, point_batches(21), optimizer=optimizer)


@healthy(world_size=2)
def weights_averaged_by_hand():
    model = mlp()
    optimizer = adamw(model)
    for window in windows(point_batches(20), 5):
        fit(model, window, optimizer=optimizer)
        for weight in model.parameters():
            dist.all_reduce(weight.data)
            weight.data /= 2


@healthy(world_size=2)
def sharded_optimizer_and_accumulation():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model, batches = DistributedDataParallel(mlp(norm=nn.BatchNorm1d)), point_batches(12)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=3e-3)
    for epoch in range(3):
        batches.sampler.set_epoch(epoch)
        for first, second in windows(batches, 2):
            with model.no_sync():
                (classify(model, first) / 2).backward()
            (classify(model, second) / 2).backward()
            update(optimizer)


@healthy()
def long_classifier():
    model = mlp(dropout=0.1)
    optimizer = adamw(model)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=3000)
    fit(model, epochs(point_batches(100), 30), optimizer=optimizer, scheduler=scheduler)


@healthy()
def long_language_model():
    model = Decoder(dropout=0.1, blocks=[Block])
    optimizer = adamw(model)
    scheduler = warm_up_and_decay(optimizer, 100, 2000)
    fit(model, epochs(text_batches(500), 4), next_token, optimizer, scheduler, clip=1.0)


@healthy()
def long_regression_with_sgd():
    def loss(model, batch):
        return F.mse_loss(model(batch[0]).squeeze(1), batch[0][:, :4].sin().sum(1))

    model = mlp(1, norm=nn.BatchNorm1d)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=1e-4)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [1000, 1500])
    fit(model, epochs(loader(points(3200), 32), 20), loss, optimizer, scheduler)
