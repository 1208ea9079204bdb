"""Jobs in which one thing is wrong. Each fault is caused as it is in real jobs.

Where a fault touches many tensors, a rule names the one that is computed first. For gradients that
is the one nearest the loss, and autograd finishes a Linear's bias before its weight. Each
step has an `unclipped_grad` row before the `grad` row, whether or not the job clips.
"""

import os
import signal
import time
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from distprobe.probe.output import writer
from harness.faults.healthy import MOMENTUM, to_bfloat16
from harness.faults.tasks import CNN, GPT, LORA, LSTM, MLP, SIGMOIDS, STAGE
from harness.faults.training import WORLD_SIZE, Expected, Job, cross_entropy

AT = 8
EVERY_RANK = tuple(range(WORLD_SIZE))
# No rank can be named for a reduced gradient, or for a weight that is the same on all ranks.
NO_RANK = ()


def _when(trainer, ranks, lasting):
    return trainer.rank in ranks and (trainer.step >= AT if lasting else trainer.step == AT)


def _changed_batch(change, ranks, lasting=False):
    def plant(trainer):
        def batch(step, micro, clean=trainer.batch):
            first, *rest = clean(step, micro)
            return change(first) if _when(trainer, ranks, lasting) else first, *rest

        trainer.batch = batch

    return plant


def _changed_output(name, change, ranks, lasting=False):
    def plant(trainer):
        def hook(module, args, output):
            return change(output) if _when(trainer, ranks, lasting) else None

        trainer.module.get_submodule(name).register_forward_hook(hook)

    return plant


def _one_nan(x):
    return x.flatten().index_fill(0, torch.tensor(5), torch.nan).view_as(x)


def _root_of_zero(x):
    """Adds nothing in forward, and has an infinite derivative."""
    return x + (x * 0).sqrt()


def _flip_a_bit(name, rank):
    def plant(trainer):
        def flip():
            if _when(trainer, [rank], False):
                trainer.module.get_parameter(name).data.view(torch.int32).view(-1)[3] ^= 1

        trainer.before_step = flip

    return plant


def _unsummed_norm_gradient(trainer):
    """As in sequence parallelism: a rank's LayerNorm learns from its own positions alone."""

    def hook(norm, args, output):
        own = (torch.arange(output.size(1)) % WORLD_SIZE == trainer.rank)[:, None]
        rest = F.layer_norm(args[0], norm.normalized_shape, norm.weight.data, norm.bias.data)
        return torch.where(own, output, rest)

    trainer.module.norm.register_forward_hook(hook)


def _bypass_ddp(trainer):
    trainer.forward = trainer.module


def _stay_in_no_sync(trainer):
    usual = trainer.syncing
    trainer.syncing = lambda micro: trainer.model.no_sync() if trainer.step >= AT else usual(micro)


def _reduce_with(weight):
    def plant(trainer):
        def hook(state, bucket):
            work = dist.all_reduce(bucket.buffer().mul_(weight(trainer)), async_op=True)
            return work.get_future().then(lambda future: future.value()[0])

        trainer.model.register_comm_hook(None, hook)

    return plant


def _same_data(trainer):
    trainer.dp_rank = 0


def _no_sampler(trainer):
    trainer.dp_rank, trainer.dp_size = 0, 1


def _restart_data(trainer):
    start, batch = trainer.step, trainer.batch
    trainer.batch = lambda step, micro: batch(step - start, micro)


def _never_set_epoch(trainer):
    batch = trainer.batch
    trainer.batch = lambda step, micro: batch(step % trainer.job.epoch, micro)


def _detach(trainer):
    trainer.module.layers[1].register_forward_pre_hook(lambda module, args: args[0].detach())


def _reentrant_checkpointing(trainer):
    trainer.module.call_block = partial(checkpoint, use_reentrant=True)


def _optimizer_before_new_head(trainer):
    """The optimizer holds the head that the model had before it was given a new one."""
    old_head = nn.Linear(32, 4)
    held = [*trainer.module.layers.parameters(), *old_head.parameters()]
    trainer.optimizer = torch.optim.AdamW(held)
    trainer.zero_grad = trainer.optimizer.zero_grad


def _never_zero_grad(trainer):
    trainer.zero_grad = lambda: None


def _loss_times(factor):
    def plant(trainer):
        trainer.loss = lambda *args: factor * cross_entropy(*args)

    return plant


def _wrong_labels(trainer):
    """Late enough for the model to have learnt the right ones."""

    def loss(logits, labels):
        wrong = (trainer.rank, trainer.step) == (2, 3 * AT)
        return cross_entropy(logits, (labels + 1) % 4 if wrong else labels)

    trainer.loss = loss


def _large_weights(trainer):
    trainer.module.blocks[1].mlp[2].bias.data[7] = 50_000


def _swelling(name, rate):
    """Weight decay with the wrong sign."""

    def plant(trainer):
        weight = trainer.module.get_parameter(name)
        trainer.before_step = lambda: weight.data.mul_(rate)

    return plant


def _one_seed_for_stages(trainer):
    torch.manual_seed(0)
    trainer.module = STAGE.build()


def _one_seed_for_layers(trainer):
    for layer in trainer.module.layers:
        torch.manual_seed(0)
        layer[0].reset_parameters()


def _forget(part):
    return lambda trainer: trainer.restores.pop(part)


def _save_stale_head(trainer):
    stale = trainer.module.head.weight.detach().clone()

    def save(path):
        if trainer.rank == 0:
            state = trainer.module.state_dict() | {"head.weight": stale}
            torch.save({"model": state, "optimizer": trainer.optimizer.state_dict()}, path)

    trainer.save = save


def _export_in_float8(trainer):
    """Also saves a copy whose quantised weights cannot be compared with the live ones."""

    def save(path, usual=trainer.save):
        usual(path)
        if trainer.rank == 0:
            state = trainer.module.state_dict()
            weights = {name: value.to(torch.float8_e4m3fn) for name, value in state.items()}
            torch.save(weights, path.with_name("export.pt"))

    trainer.save = save


def _kill(trainer):
    """Rank 2 is killed inside a layer before its first file is due, however busy the machine is."""
    writer.FIRST_INTERVAL = writer.LAST_INTERVAL = 3600.0
    _changed_output("layers.1.0", lambda x: os.kill(os.getpid(), signal.SIGKILL), [2])(trainer)


def _hang(trainer):
    """Rank 1 sticks inside a layer, until the job's time limit ends every rank."""
    pids, began = [None] * WORLD_SIZE, {}
    dist.all_gather_object(pids, os.getpid())
    trainer.before_step = lambda: began.setdefault(trainer.step, time.monotonic())

    def stick(x):
        # Many times as long as a step takes, however busy the machine is.
        time.sleep(3 + 3 * (began[AT] - began[1]))
        for pid in sorted(pids, key=lambda pid: pid == os.getpid()):
            os.kill(pid, signal.SIGTERM)
        time.sleep(60)

    _changed_output("layers.1.0", stick, [1])(trainer)


def _sleep(seconds):
    """Longer on a busy machine, so that it stays a large share of a step."""
    time.sleep(seconds * max(1, os.getloadavg()[0] / os.cpu_count()))


def _slow_module(trainer):
    _changed_output("layers.1", lambda x: _sleep(0.06) or x, [2], lasting=True)(trainer)


def _slow_batches(ranks):
    return _changed_batch(lambda x: _sleep(0.06) or x, ranks, lasting=True)


def _loader_for_every_rank(trainer):
    def collate(_, clean=trainer.batch):
        _sleep(0.06)
        return clean(trainer.step, 0)

    batches = iter(DataLoader(range(trainer.job.steps), collate_fn=collate))
    trainer.batch = lambda step, micro: next(batches)


def _longer_batches(trainer):
    """Rank 3 gets four times the samples, and each sample takes its time."""

    def batch(step, micro, clean=trainer.batch):
        parts = [clean(step + 100 * n, micro) for n in range(4 if trainer.rank == 3 else 1)]
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    trainer.batch = batch
    _changed_output("layers.1", lambda x: _sleep(len(x) / 400) or x, EVERY_RANK, True)(trainer)


def _keep_losses(trainer):
    """Rank 1 keeps each loss, whose graph holds a table that its last function looked at."""
    kept = []

    class Weighted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, loss):
            ctx.table = torch.ones(1_500_000 if trainer.rank == 1 else 1)
            return loss.clone()

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    def scale(loss):
        kept.append(Weighted.apply(loss))
        return kept[-1] if trainer.rank == 1 else kept.pop()

    trainer.scaler.scale = scale


def _layers_as_blocks(trainer):
    """Each layer becomes a unit of FSDP, whose all-gathers even out the ranks' forward passes."""
    vars(trainer.module)["blocks"] = list(trainer.module.layers)


# A short `stall_seconds` has the line sampled often enough for so short a job.
_TIMED = {"steps": 26, "attach": {"probes": "timing", "stall_seconds": 1}}
# A rank may be late by chance in the steps just before its fault begins.
_ABOUT_AT = range(AT - 2, AT + 3)
_FP16 = {"autocast": torch.float16}

PLANTED = {
    "nan_in_batch": Job(
        CNN, Expected("non_finite", AT, (1,), "input", "model"), plant=_changed_batch(_one_nan, [1])
    ),
    "nan_in_forward": Job(
        GPT,
        Expected("non_finite", AT, (2,), "activation", "blocks.1"),
        plant=_changed_output("blocks.1.mlp", torch.log, [2]),
        layout="fsdp",
        steps=10,
    ),
    "nan_in_backward": Job(
        MLP,
        Expected("non_finite", AT, (3,), "local_grad", "layers.1.0.bias"),
        plant=_changed_output("layers.1.0", _root_of_zero, [3]),
        clip=1.0,
    ),
    # Under autocast, plain torch finishes a Linear's weight before its bias.
    "nan_behind_scaler": Job(
        MLP,
        Expected("non_finite", AT, (3,), "local_grad", "layers.1.0.weight"),
        plant=_changed_output("layers.1.0", _root_of_zero, [3], lasting=True),
        loss_scale=1024,
        steps=16,
        **_FP16,
    ),
    "nan_in_pipeline": Job(
        STAGE,
        Expected("non_finite", AT, (1,), "activation", "layers.0"),
        plant=_changed_output("layers.0.0", _one_nan, [1]),
        layout="pipeline",
    ),
    # Weights are read as a step begins, so step 0's update shows at step 1.
    "layernorm_drift": Job(
        GPT,
        Expected("replica_drift", 1, EVERY_RANK, "param", "norm.weight"),
        plant=_unsummed_norm_gradient,
        layout="tp",
        steps=4,
    ),
    "bit_flip": Job(
        LSTM,
        Expected("replica_drift", AT, (2,), "param", "head.weight"),
        plant=_flip_a_bit("head.weight", 2),
    ),
    "bypassed_ddp": Job(
        MLP, Expected("unsynced_grads", 0, EVERY_RANK, "grad", "head.bias"), plant=_bypass_ddp
    ),
    "stuck_in_no_sync": Job(
        CNN, Expected("unsynced_grads", AT, EVERY_RANK, "grad", "4.bias"), plant=_stay_in_no_sync
    ),
    "hook_drops_rank": Job(
        MLP,
        Expected("bad_reduction", AT, (1,), "unclipped_grad", "head.bias"),
        plant=_reduce_with(lambda trainer: 0 if _when(trainer, [1], True) else 1 / WORLD_SIZE),
        clip=0.1,
    ),
    "hook_sums": Job(
        CNN,
        Expected("bad_reduction", 0, NO_RANK, "unclipped_grad", "4.bias"),
        plant=_reduce_with(lambda trainer: 1),
    ),
    "no_sampler": Job(
        MLP,
        Expected("duplicate_data", 0, EVERY_RANK, "input", "model"),
        plant=_no_sampler,
        epoch=20,
    ),
    "one_data_seed": Job(
        GPT,
        Expected("duplicate_data", 0, EVERY_RANK, "input", "model"),
        plant=_same_data,
        layout="fsdp_tp",
        steps=4,
    ),
    "resume_restarts_data": Job(
        MLP,
        Expected("replayed_data", AT, EVERY_RANK, "input", "model"),
        plant=_restart_data,
        resume_at=AT,
    ),
    "no_set_epoch": Job(
        CNN,
        Expected("replayed_data", 5, EVERY_RANK, "input", "model"),
        plant=_never_set_epoch,
        epoch=5,
    ),
    "detach": Job(
        MLP,
        Expected("no_gradient", 0, NO_RANK, "grad", "layers.0.0.bias"),
        plant=_detach,
        unused=True,
    ),
    # Every adapter is cut off, and this one is nearest the loss.
    "lora_cut_off": Job(
        LORA,
        Expected("no_gradient", 0, NO_RANK, "grad", "blocks.1.v.lora_b.weight"),
        plant=_reentrant_checkpointing,
        unused=True,
        steps=6,
    ),
    "replaced_head": Job(
        MLP,
        Expected("not_updated", 0, NO_RANK, "update", "head.bias"),
        plant=_optimizer_before_new_head,
    ),
    # The rule names the weight that loses most updates, and this one is by far the largest.
    "bf16_swallows": Job(
        GPT,
        Expected("not_updated", 0, NO_RANK, "update", "tokens.weight"),
        prepare=to_bfloat16,
        lr=1e-5,
        steps=6,
    ),
    # The head's bias has 4 elements, which is too few for the rule.
    "no_zero_grad": Job(
        MLP,
        Expected("stale_grads", 1, NO_RANK, "unclipped_grad", "head.weight"),
        plant=_never_zero_grad,
    ),
    # The head is tied to the embedding, so its gradient is finished last.
    "no_zero_grad_clipped": Job(
        GPT,
        Expected("stale_grads", 1, NO_RANK, "unclipped_grad", "norm.weight"),
        plant=_never_zero_grad,
        layout="fsdp",
        clip=0.5,
        steps=5,
    ),
    # In these two, the first captured gradient, of the last block's output, is already near 1e-5.
    "fp16_unscaled": Job(
        MLP,
        Expected("underflow", 0, NO_RANK, "activation_grad", "layers.2"),
        plant=_loss_times(1e-3),
        **_FP16,
    ),
    "fp16_collapsed_scale": Job(
        MLP,
        Expected("underflow", 0, NO_RANK, "activation_grad", "layers.2"),
        loss_scale=2.0**-10,
        **_FP16,
    ),
    "near_fp16_limit": Job(
        GPT,
        Expected("overflow_risk", 0, EVERY_RANK, "activation", "blocks.1"),
        prepare=_large_weights,
        loss_scale=2.0**16,
        steps=6,
        **_FP16,
    ),
    "bad_batch": Job(
        CNN,
        Expected("spike", AT, (1,), "input", "model"),
        plant=_changed_batch(lambda x: x * 20, [1]),
    ),
    "bad_labels": Job(
        CNN,
        Expected("spike", 3 * AT, (2,), "logged", "loss"),
        plant=_wrong_labels,
        optimizer=MOMENTUM,
        lr=0.1,
        steps=26,
    ),
    "bad_device": Job(
        GPT,
        Expected("spike", AT, (3,), "activation", "blocks.0"),
        plant=_changed_output("blocks.0.mlp", lambda x: x * 256, [3]),
    ),
    # The rule dates a rise from its last step in the lowest 8%, and 8% of 23 equal steps is 1.8.
    "growing_logits": Job(
        MLP,
        Expected("growth", 1, NO_RANK, "param", "head.weight"),
        plant=_swelling("head.weight", 1.25),
        steps=24,
    ),
    # The branch starts at a third of the embeddings' size, so it has overtaken them by step 5.
    "growing_residual": Job(
        GPT,
        Expected("growth", range(6), NO_RANK, "activation", "blocks.0"),
        plant=_swelling("blocks.0.mlp.2.weight", 1.25),
        steps=24,
    ),
    "deep_sigmoids": Job(SIGMOIDS, Expected("vanishing", 0, NO_RANK, "grad", "layers.0.0.weight")),
    # The rule names the smallest gradient. Plain torch on one process finds this one smallest.
    "gradients_at_eps": Job(
        CNN, Expected("vanishing", 0, NO_RANK, "grad", "0.0.weight"), plant=_loss_times(1e-8)
    ),
    "unnormalised_rank": Job(
        MLP,
        Expected("outlier_rank", AT, (2,), "input", "model"),
        plant=_changed_batch(lambda x: x * 2, [2], lasting=True),
    ),
    "faulty_rank": Job(
        LSTM,
        Expected("outlier_rank", AT, (0,), "activation", "embed"),
        plant=_changed_output("embed", lambda x: x / 4, [0], lasting=True),
    ),
    "stages_share_seed": Job(
        STAGE,
        Expected("identical_init", 0, EVERY_RANK, "param", "layers.0.0.weight"),
        prepare=_one_seed_for_stages,
        layout="pipeline",
    ),
    # The rule names the first weight that is a copy of an earlier one.
    "layers_share_seed": Job(
        MLP,
        Expected("identical_init", 0, NO_RANK, "param", "layers.1.0.weight"),
        prepare=_one_seed_for_layers,
    ),
    # In these two, all the state is lost, so the model's first parameter is named.
    "adam_not_restored": Job(
        MLP,
        Expected("bad_resume", AT, NO_RANK, "optimizer_state", "layers.0.0.weight"),
        plant=_forget("optimizer"),
        resume_at=AT,
    ),
    "momentum_not_restored": Job(
        CNN,
        Expected("bad_resume", AT, NO_RANK, "optimizer_state", "0.0.weight"),
        plant=_forget("optimizer"),
        optimizer=MOMENTUM,
        resume_at=AT,
        overlap=2,
    ),
    # The rule names the weight that is furthest off. In plain torch, this one has moved most.
    "weights_not_restored": Job(
        LSTM,
        Expected("bad_resume", AT, NO_RANK, "param", "head.bias"),
        plant=_forget("model"),
        resume_at=AT,
    ),
    "stale_checkpoint": Job(
        MLP,
        Expected("checkpoint_mismatch", AT - 1, NO_RANK, "saved_param", "model.head.weight"),
        plant=_save_stale_head,
        resume_at=AT,
    ),
    # The rule names the first of the file's weights in alphabetical order.
    "float8_export": Job(
        MLP,
        Expected("unchecked_weights", AT - 1, NO_RANK, "saved_param", "head.bias"),
        plant=_export_in_float8,
        resume_at=AT,
    ),
    # The rank dies before it has written a file, so its last tensor is lost.
    "killed_rank": Job(
        MLP,
        Expected("missing_rank", AT, (2,), None, None),
        plant=_kill,
        fatal=True,
    ),
    "hung_rank": Job(
        MLP,
        Expected("missing_rank", AT, (1,), "activation", "layers.0"),
        plant=_hang,
        fatal=True,
    ),
    **{
        f"{name}_{layout}": Job(MLP, Expected(*expected, None, None), plant=plant, **settings)
        for layout in ("ddp", "fsdp")
        for settings in [{"layout": layout, **_TIMED, "prepare": _layers_as_blocks}]
        for name, plant, expected in (
            ("slow_module", _slow_module, ("slow_rank", _ABOUT_AT, (2,))),
            ("slow_rank_loader", _slow_batches([1]), ("slow_rank", _ABOUT_AT, (1,))),
            # The rule judges the last three quarters of the steps.
            ("leak", _keep_losses, ("memory_growth", 6, (1,))),
        )
    },
    "longer_batches": Job(
        MLP, Expected("slow_rank", _ABOUT_AT, (3,), None, None), plant=_longer_batches, **_TIMED
    ),
    # The first step's wait is not timed.
    "slow_loader": Job(
        MLP,
        Expected("slow_loader", range(1, 4), EVERY_RANK, None, None),
        plant=_loader_for_every_rank,
        **_TIMED,
    ),
}
