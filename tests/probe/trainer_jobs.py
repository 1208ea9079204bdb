"""Short jobs under each trainer. Each returns what the trainer itself reports for every step.

A job takes a folder, its number of micro-batches a step, and whether to use a loss scale. A report
maps a step's number to its loss, learning rate and gradient norm before clipping.
"""

import os
from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.probe.jobs import Toy, batch

STEPS = 4
TEXTS = [f"line {n} holds {'some words ' * (n % 3)}and ends" for n in range(48)]


def new_scaler():
    """It overflows float16 at first, so the first step is skipped. After that it keeps growing."""
    return torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-24, growth_interval=1)


def mean_over_ranks(values):
    total = torch.tensor(values, dtype=torch.float64).mean()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def decay(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def plain(folder, accumulation, scaled):
    model = DistributedDataParallel(Toy())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    schedule, report = decay(optimizer), {}
    scaler = new_scaler() if scaled else torch.amp.GradScaler("cpu", enabled=False)
    for step in range(STEPS):
        losses = []
        for micro in range(accumulation):
            with nullcontext() if micro == accumulation - 1 else model.no_sync():
                with torch.autocast("cpu", torch.float16, enabled=scaled):
                    loss = model(batch(step * 3 + micro, dist.get_rank())).float().square().mean()
                scaler.scale(loss / accumulation).backward()
            losses.append(loss.item())
        scaler.unscale_(optimizer)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        report[step] = mean_over_ranks(losses), schedule.get_last_lr()[0], norm.item()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    return report


def reset_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    os.environ["ACCELERATE_USE_CPU"] = "true"
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def give_scaler(accelerator):
    """Accelerate makes a scaler only for a GPU, and uses this one just as it would its own."""
    assert accelerator.mixed_precision == "fp16"
    accelerator.scaler, accelerator.native_amp = new_scaler(), True


def accelerate(folder, accumulation, scaled):
    from accelerate import Accelerator

    reset_accelerate()
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulation,
        mixed_precision="fp16" if scaled else "no",
    )
    if scaled:
        give_scaler(accelerator)
    model = Toy()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, decay(optimizer))
    report, losses = {}, []
    for micro in range(STEPS * accumulation):
        with accelerator.accumulate(model):
            loss = model(batch(micro, dist.get_rank())).square().mean()
            accelerator.backward(loss)
            losses.append(loss.item())
            if accelerator.sync_gradients:
                norm = accelerator.clip_grad_norm_(model.parameters(), 0.1).item()
                report[len(report)] = mean_over_ranks(losses), schedule.get_last_lr()[0], norm
                losses = []
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    return report


def tiny_llama():
    import transformers

    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    tokens = {"vocab_size": 384, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
    config = transformers.LlamaConfig(num_hidden_layers=1, **sizes, **tokens)
    return transformers.LlamaForCausalLM(config)


def build_trainer(arguments):
    import transformers

    model, rows = tiny_llama(), torch.randint(2, 384, (48, 8))
    # Sequences with unequal numbers of labels make a mean of means differ from the real loss.
    data = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < n % 5, -100)}
        for n, ids in enumerate(rows)
    ]
    return transformers.Trainer(
        model, transformers.TrainingArguments(**arguments), train_dataset=data
    )


def build_trl(kind, arguments):
    import datasets
    import transformers
    import trl

    datasets.disable_progress_bars()
    shared = {"processing_class": transformers.ByT5Tokenizer()}
    prompts, ends = [text[:8] for text in TEXTS], [text[8:] for text in TEXTS]
    if kind == "sft":
        data = datasets.Dataset.from_dict({"text": TEXTS})
        return trl.SFTTrainer(
            tiny_llama(), trl.SFTConfig(**arguments), train_dataset=data, **shared
        )
    if kind == "dpo":
        pairs = {"prompt": prompts, "chosen": ends, "rejected": [end.upper() for end in ends]}
        data, config = datasets.Dataset.from_dict(pairs), trl.DPOConfig(**arguments)
        return trl.DPOTrainer(tiny_llama(), tiny_llama(), config, train_dataset=data, **shared)

    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    config = trl.GRPOConfig(num_generations=2, max_completion_length=6, beta=0.0, **arguments)
    data = datasets.Dataset.from_dict({"prompt": prompts})
    return trl.GRPOTrainer(tiny_llama(), reward, config, train_dataset=data, **shared)


def hugging_face(build, folder, accumulation, scaled):
    reset_accelerate()
    trainer = build(
        {
            "output_dir": str(folder),
            "use_cpu": True,
            "bf16": False,
            "fp16": scaled,
            "max_steps": STEPS,
            "learning_rate": 1e-2,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": accumulation,
            "max_grad_norm": 0.1,
            "logging_steps": 1,
            "save_strategy": "no",
            "report_to": [],
            "disable_tqdm": True,
            "ddp_find_unused_parameters": False,
        }
    )
    if scaled:
        give_scaler(trainer.accelerator)
    trainer.train()
    logs = [log for log in trainer.state.log_history if "loss" in log]
    # It logs a step under the count of steps done, which is one more than the step's number.
    return {log["step"] - 1: (log["loss"], log["learning_rate"], log["grad_norm"]) for log in logs}


def lightning(folder, accumulation, scaled):
    import lightning
    from lightning.pytorch.plugins import MixedPrecision
    from lightning.pytorch.plugins.environments import TorchElasticEnvironment
    from lightning.pytorch.utilities import grad_norm

    report, losses = {}, []

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Toy()

        def training_step(self, inputs, index):
            loss = self.net(inputs).float().square().mean()
            losses.append(loss.item())
            return {"loss": loss}

        def on_before_optimizer_step(self, optimizer):
            norm = float(grad_norm(self, 2)["grad_2.0_norm_total"])
            rate = optimizer.param_groups[0]["lr"]
            report[self.global_step] = mean_over_ranks(losses), rate, norm
            losses.clear()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), 1e-2)
            return [optimizer], [{"scheduler": decay(optimizer), "interval": "step"}]

    size = dist.get_world_size()
    plugins = [MixedPrecision("16-mixed", "cpu", new_scaler())] if scaled else []
    trainer = lightning.Trainer(
        default_root_dir=folder,
        accelerator="cpu",
        devices=size,
        plugins=plugins + ([TorchElasticEnvironment()] if size > 1 else []),
        max_steps=STEPS,
        accumulate_grad_batches=accumulation,
        gradient_clip_val=0.1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = [batch(index) for index in range(STEPS * accumulation * size)]
    trainer.fit(Module(), torch.utils.data.DataLoader(data, batch_size=None))
    return report


# Each job, and what the run must name as the source of its loss.
TRAINERS = {
    "torch": (plain, "backward"),
    "accelerate": (accelerate, "backward"),
    "trainer": (partial(hugging_face, build_trainer), "transformers"),
    **{
        f"trl-{kind}": (partial(hugging_face, partial(build_trl, kind)), "transformers")
        for kind in ("sft", "dpo", "grpo")
    },
    "lightning": (lightning, "lightning"),
}
