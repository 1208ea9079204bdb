"""Faults between the gradient and the update."""

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from torch.utils.checkpoint import checkpoint

from harness.corpus.case import case
from harness.corpus.loops import adamw, classify, epochs, fit, next_token, update, windows
from harness.corpus.models import Block, Decoder, LoRA, mlp
from harness.corpus.samples import point_batches, text_batches


def warm_up_and_decay(optimizer, warm_up, total):
    return LambdaLR(optimizer, lambda i: max(0, min(i / warm_up, (total - i) / (total - warm_up))))


@case(
    "Lightning-AI/pytorch-lightning/issues/19534", step=range(2), rule="bad_schedule", says="seldom"
)
def scheduler_per_epoch(faulty):
    """A schedule in steps is stepped once an epoch, so the rate stays at the start of its
    warm-up."""
    model, batches = mlp(), point_batches(12)
    optimizer = adamw(model)
    scheduler = warm_up_and_decay(optimizer, 6, 36)
    for _ in range(3):
        fit(model, batches, optimizer=optimizer, scheduler=None if faulty else scheduler)
        if faulty:
            scheduler.step()
    return model


@case("huggingface/accelerate/issues/1299", rule="lost_gradients", says="the last")
def zero_grad_each_microbatch(faulty):
    """zero_grad runs just before the last micro-batch, so only that one reaches the update."""
    model = mlp()
    optimizer = adamw(model)
    for index, batch in enumerate(point_batches(48)):
        last = index % 4 == 3
        if faulty and last:
            optimizer.zero_grad()
        (classify(model, batch) / 4).backward()
        if last:
            optimizer.step()
            if not faulty:
                optimizer.zero_grad()
    return model


@case(
    "https://stackoverflow.com/questions/60335387/pytorch-mnist-example-not-converge",
    step=1,
    rule="stale_grads",
)
def no_zero_grad(faulty):
    """zero_grad is never called, so each step's gradient contains all the earlier ones."""
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for batch in point_batches():
        if not faulty:
            optimizer.zero_grad()
        classify(model, batch).backward()
        optimizer.step()
    return model


@case("huggingface/accelerate/issues/3256", world_size=2, rule="not_updated")
def optimizer_before_wrapping(faulty):
    """The optimizer is built before FSDP replaces the parameters, so the model is never updated."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = mlp()
    early = adamw(model) if faulty else None
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    fit(model, point_batches(10), optimizer=early)
    return torch.cat([p.full_tensor().flatten() for p in model.parameters()])


@case("facebookresearch/deit/issues/39", world_size=2, tensor="embed", rule="wrong_decay")
def decay_on_exempt_weights(faulty):
    """DDP hides the model's no_weight_decay(), so the weights that it exempts are decayed."""

    class Model(Decoder):
        def no_weight_decay(self):
            return {"embed.weight"}

    wrapped = nn.parallel.DistributedDataParallel(Model())
    source = wrapped if faulty else wrapped.module
    exempt = source.no_weight_decay() if hasattr(source, "no_weight_decay") else ()
    plain, decayed = [], []
    for name, weight in source.named_parameters():
        (plain if weight.ndim == 1 or name in exempt else decayed).append(weight)
    groups = [{"params": plain, "weight_decay": 0}, {"params": decayed, "weight_decay": 0.05}]
    return fit(wrapped, text_batches(10), next_token, torch.optim.AdamW(groups, 3e-3))


@case("pytorch/pytorch/issues/115607", step=range(6, 8), rule="not_updated")
def optimizer_stops(faulty):
    """After one step without gradients, a compiled optimizer's step never updates anything
    again."""

    class Traced(torch.optim.Adam):
        empty = False

        def _init_group(self, group, *lists):
            self.empty |= all(p.grad is None for p in group["params"])
            return False if self.empty else super()._init_group(group, *lists)

    model = mlp()
    optimizer = (Traced if faulty else torch.optim.Adam)(model.parameters(), 3e-3)
    for step, batch in enumerate(point_batches(20)):
        classify(model, batch).backward()
        if step == 6:
            optimizer.zero_grad()
        update(optimizer)
    return model


@case("deepspeedai/DeepSpeed/pull/7967", rule="lost_gradients", says="the first")
def first_microbatch_only(faulty):
    """Gradients are copied to the offload buffer for the first micro-batch only, so the
    rest are lost."""
    model = mlp()
    optimizer = adamw(model)
    for window in windows(point_batches(48), 4):
        offloaded = {weight: torch.zeros_like(weight) for weight in model.parameters()}
        for index, batch in enumerate(window):
            (classify(model, batch) / 4).backward()
            for weight, total in offloaded.items():
                if index == 0 or not faulty:
                    total += weight.grad
                weight.grad = None
        for weight, total in offloaded.items():
            weight.grad = total
        update(optimizer)
    return model


@case("ultralytics/ultralytics/pull/11217", step=2, rule="lost_gradients")
def leftover_microbatches_dropped(faulty):
    """zero_grad at the start of an epoch throws away the micro-batches left over from the
    last one."""
    model, batches, pending = mlp(), point_batches(10), 0
    optimizer = adamw(model)
    for _ in range(6):
        if faulty:
            optimizer.zero_grad()
        for batch in batches:
            (classify(model, batch) / 4).backward()
            pending += 1
            if pending % 4 == 0:
                update(optimizer)
    return model


@case("NVIDIA/Megatron-LM/pull/5976", step=range(2), rule="uninitialised", says="bias correction")
def dummy_step_counted(faulty):
    """A dummy step that allocates Adam's state stays counted, so the first updates are too
    small."""
    model = mlp()
    optimizer = adamw(model, 0.0)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    update(optimizer)
    optimizer.param_groups[0]["lr"] = 3e-3
    if not faulty:
        for state in optimizer.state.values():
            state["step"].zero_()
    return fit(model, point_batches(), optimizer=optimizer)


@case(
    "https://discuss.pytorch.org/t/obtaining-abnormal-changes-in-loss-and-accuracy/84911",
    tensor="head",
    rule="frozen_head",
)
def nearly_all_frozen(faulty):
    """The new, random head is frozen with the backbone, so only the norms can learn."""
    model = mlp(norm=nn.BatchNorm1d).requires_grad_(False)
    model.norm.requires_grad_(True)
    model.head.requires_grad_(not faulty)
    return fit(model, point_batches())


@case("open-mmlab/mmpretrain/issues/702", tensor="stem")
def freeze_never_applied(faulty):
    """Stages are frozen only in train(), which is called too late, so they train after all."""

    class Backbone(nn.Module):
        def __init__(self, frozen_stages):
            super().__init__()
            self.layers, self.frozen_stages = mlp(), frozen_stages

        def train(self, mode=True):
            self.layers[: self.frozen_stages].requires_grad_(False)
            return super().train(mode)

        def forward(self, x):
            return self.layers(x)

    model = Backbone(frozen_stages=1)
    return fit(model if faulty else model.train(), point_batches())


@case(
    "Lightning-AI/pytorch-lightning/issues/1476",
    step=range(2),
    rule="bad_schedule",
    says="micro-batches",
)
def scheduler_per_microbatch(faulty):
    """The scheduler steps on every micro-batch, so the warm-up is 4 times too short."""
    model = mlp()
    optimizer = adamw(model)
    scheduler = LambdaLR(optimizer, lambda step: min(1, (step + 1) / 16))
    for index, batch in enumerate(point_batches(80)):
        (classify(model, batch) / 4).backward()
        if index % 4 == 3:
            update(optimizer)
        if faulty or index % 4 == 3:
            scheduler.step()
    return model


@case(
    "Lightning-AI/pytorch-lightning/issues/18570",
    step=range(3, 6),
    rule="bad_schedule",
    says="ran out",
)
def schedule_length_in_epochs(faulty):
    """The schedule's length is the number of epochs and not of steps, so the rate is soon 0."""
    model = mlp()
    optimizer = adamw(model)
    scheduler = warm_up_and_decay(optimizer, 2, 5 if faulty else 5 * 8)
    return fit(model, epochs(point_batches(8), 5), optimizer=optimizer, scheduler=scheduler)


@case("Lightning-AI/pytorch-lightning/issues/9694", rule="bad_clipping", says="unscaled")
def clip_before_unscale(faulty):
    """Gradients are clipped while they carry the loss scale, so they end up far too small."""
    model = Decoder()
    optimizer, scaler = adamw(model), torch.amp.GradScaler("cpu")
    for batch in text_batches():
        with torch.autocast("cpu", torch.float16):
            loss = next_token(model, batch)
        scaler.scale(loss).backward()
        if not faulty:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return model


@case("cloneofsimo/lora/issues/26", tensor="lora", rule="no_gradient")
def reentrant_checkpoint(faulty):
    """Reentrant checkpointing gets inputs that need no gradient, so the adapters in it get none."""

    class Recomputed(Block):
        def forward(self, x, mask):
            return checkpoint(super().forward, x, mask, use_reentrant=faulty)

    model = Decoder(blocks=(Recomputed, Recomputed)).requires_grad_(False)
    for block in model.blocks:
        block.qkv = LoRA(block.qkv)
    model.head = LoRA(model.head)
    return fit(model, text_batches(), next_token)
