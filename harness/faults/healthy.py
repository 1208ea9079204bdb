"""Jobs with nothing wrong, chosen for what could be mistaken for a fault."""

import math
from functools import partial

import torch

from harness.faults.tasks import CNN, GATED, GPT, LORA, LSTM, MLP, MOE, STAGE
from harness.faults.training import Job

MOMENTUM = partial(torch.optim.SGD, momentum=0.9)


def to_bfloat16(trainer):
    trainer.module.bfloat16()


def _fixed_batch(trainer):
    batch = trainer.batch(0, 0)
    trainer.batch = lambda step, micro: batch


def _uneven_batches(trainer):
    """Each rank's batch has from 8 to 512 samples, drawn anew at every step."""

    def batch(step, micro):
        generator = torch.Generator().manual_seed(step * trainer.dp_size + trainer.dp_rank)
        return trainer.job.task.sample(
            generator, int(torch.randint(8, 513, (), generator=generator))
        )

    trainer.batch = batch


def _unfreeze_later(trainer):
    first = trainer.module.blocks[0]
    trainer.before_step = lambda: first.requires_grad_(trainer.step >= 7)


def _warm_up_and_decay(step):
    return min(step / 10, (1 + math.cos(math.pi * (step - 10) / 13)) / 2 if step > 10 else 1)


def _long_cosine(step):
    return min(step / 30, (1 + math.cos(math.pi * step / 300)) / 2)


HEALTHY = {
    "gpt_ddp": Job(GPT, steps=24, lr=1e-2),
    "gpt_fsdp": Job(GPT, layout="fsdp", steps=8, clip=0.5),
    "gpt_hsdp": Job(GPT, layout="hsdp", steps=8, accumulate=2),
    "gpt_tp": Job(GPT, layout="tp", steps=8),
    "gpt_fsdp_tp": Job(GPT, layout="fsdp_tp", steps=8),
    "pipeline": Job(STAGE, layout="pipeline"),
    "cnn_batchnorm_sgd": Job(CNN, optimizer=MOMENTUM, lr=0.1, steps=24, attach={"probes": "all"}),
    "lstm_clipped": Job(LSTM, lr=1e-2, clip=0.1, steps=24),
    "idle_experts": Job(MOE, unused=True),
    "lora_warm_up": Job(LORA, schedule=lambda step: step / 14),
    "fp16_scaler": Job(GPT, autocast=torch.float16, loss_scale=2.0**22, clip=1.0),
    "bf16_autocast": Job(GPT, autocast=torch.bfloat16, accumulate=2, steps=8),
    "bf16_weights": Job(GPT, prepare=to_bfloat16, lr=1e-3, steps=8),
    "warm_up_and_decay": Job(GPT, schedule=_warm_up_and_decay, lr=1e-2, steps=24),
    "shuffled_epochs": Job(MLP, epoch=3, steps=24),
    "overfit_one_batch": Job(MLP, plant=_fixed_batch, lr=1e-2, steps=40),
    "zero_initialised": Job(GATED, schedule=lambda step: min(1, step / 5), lr=1e-2, steps=24),
    "unfrozen_later": Job(
        GPT, plant=_unfreeze_later, unused=True, optimizer=torch.optim.SGD, lr=0.3
    ),
    "resumed": Job(CNN, resume_at=6),
    "resumed_with_overlap": Job(LSTM, resume_at=6, overlap=3),
    "sparse_selection": Job(
        GPT, steps=40, attach={"steps": "0-:5", "ranks": "1,3", "sketch": 0, "histogram": False}
    ),
    "uneven_batches": Job(MLP, plant=_uneven_batches, steps=40, attach={"probes": "timing"}),
    # These run until the model has learnt its task, when gradients are small and erratic.
    "long_memorising": Job(MLP, epoch=4, lr=1e-2, steps=400),
    "long_fp16_resumed": Job(
        MLP, autocast=torch.float16, loss_scale=2.0**16, clip=1.0, resume_at=200, steps=300
    ),
    "long_cnn_sgd": Job(CNN, optimizer=MOMENTUM, lr=0.1, steps=300),
    "long_gpt_cosine": Job(GPT, schedule=_long_cosine, lr=1e-2, clip=1.0, steps=300),
}
