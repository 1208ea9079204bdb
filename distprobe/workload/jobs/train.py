"""`workload=train`: a language model's training loop, in any layout, with the probes attached."""

import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from distprobe.format.errors import ConfigError, InputError
from distprobe.format.folder import RunFolder
from distprobe.workload.config import JobConfig
from distprobe.workload.data.batches import LoaderState, count_windows, gather, next_starts
from distprobe.workload.data.corpus import corpus_splits
from distprobe.workload.data.token_files import map_tokens, read_manifest
from distprobe.workload.jobs.prepare import Attach, choose_window, prepare_tokens, token_losses
from distprobe.workload.model.checkpoints import (
    Progress,
    latest_checkpoint,
    restore_optimizer,
    save_checkpoint,
)
from distprobe.workload.model.loading import (
    ResolvedModel,
    is_declared_causal,
    load_model,
    resolve_model,
)
from distprobe.workload.model.parallel import parallelize, plan_mesh
from distprobe.workload.world import World, world_size


def check_train(job: JobConfig) -> None:
    """Raise for bad settings that can be found before the process group starts."""
    dp_size = plan_mesh(job.parallel, world_size()).dp_size
    if job.train.batch_size < dp_size:
        raise ConfigError(
            f"train.batch_size={job.train.batch_size} is shared by {dp_size} data-parallel ranks, "
            f"and each needs a sequence; use train.batch_size={dp_size} or more"
        )


def _is_restart() -> bool:
    counts = (os.environ.get(f"{name}_RESTART_COUNT", "0") for name in ("TORCHELASTIC", "SLURM"))
    return any(count not in ("", "0") for count in counts)


def _first_cursor(
    job: JobConfig, resolved: ResolvedModel, tokens: Path, window: int
) -> LoaderState:
    """The loader's first state: the checkpoint's if the data is the same, or else a new one."""
    if not (resolved.checkpoint and resolved.trainer_state):
        return LoaderState(job.train.seed, window)
    saved = resolved.trainer_state.progress.cursor
    then, now = (read_manifest(f).splits.get("train") for f in (resolved.checkpoint, tokens))
    if then != now and not job.data.path:
        raise InputError(
            f"{resolved.checkpoint} was trained on other data than this; give the data keys of its "
            "run, or its run's tokens folder as data.path"
        )
    return saved if then == now and saved.window == window else LoaderState(saved.seed, window)


def _rebuild_ddp_buckets(model: nn.Module, batch: tuple[Tensor, Tensor], world: World) -> None:
    """Run one throwaway backward, so that a resumed DDP job continues bit for bit.

    DDP rebuilds its gradient buckets after its first backward, which changes how their sums round.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        token_losses(model, batch, world.device).sum().backward()
        model.zero_grad()


def run_train(job: JobConfig, folder: RunFolder, attach: Attach, world: World) -> None:
    config, mesh_shape = job.train, plan_mesh(job.parallel, world.size)
    own_checkpoint = world.on_first_rank(
        lambda: _is_restart() and latest_checkpoint(folder.checkpoints)
    )
    resolved = resolve_model(replace(job, checkpoint=own_checkpoint) if own_checkpoint else job)
    resumed = resolved.trainer_state.progress if resolved.trainer_state else None
    first_step = resumed.step if resumed else 0
    if first_step >= config.max_steps:
        done = f"{resolved.checkpoint} has finished {first_step} steps already"
        if own_checkpoint:
            world.say(done)
            return
        raise ConfigError(f"{done}; set train.max_steps, which counts from step 0, above that")

    source, tokenizer = prepare_tokens(
        job.data, corpus_splits, resolved.tokenizer, folder.root, world
    )
    tokens = map_tokens(source, "train")[: job.data.max_tokens]
    model, notes = load_model(resolved, tokenizer, config.seed)
    if not is_declared_causal(model):
        raise ConfigError(
            f"the model is a {type(model).__name__}, not a causal language model, so it would see "
            "its own targets; train it with your own script, given after --"
        )
    window = choose_window(job.data.window or (resumed.cursor.window if resumed else None), model)
    count_windows(len(tokens), window)
    cursor = _first_cursor(job, resolved, source, window)
    n_parameters = sum(parameter.numel() for parameter in model.parameters())
    wrapped = parallelize(model.train(), mesh_shape, world)
    # One fused call cannot take both DTensors and the parameters that tp leaves whole.
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, betas=(0.9, 0.95), foreach=False)
    if resolved.checkpoint and resumed:
        restore_optimizer(resolved.checkpoint, model, optimizer)
        _rebuild_ddp_buckets(wrapped, gather(tokens, np.zeros(1, int), window), world)
        data = "" if cursor == resumed.cursor else "; the data is new, and is read from its start"
        notes.append(f"resuming {resolved.checkpoint} at step {first_step}{data}")

    with attach(wrapped, optimizer, start_step=first_step) as probe:
        for line in notes:
            world.say(line)
        world.say(
            f"training {n_parameters:,} parameters on {len(tokens):,} tokens, "
            f"{config.batch_size} x {window} a step, {mesh_shape}, {world.device.type}"
        )
        report_every = min(max(config.max_steps // 10, 1), 100)
        started = time.monotonic()
        for step in range(first_step, config.max_steps):
            # Dropout, in a model that has it, then needs no saved state either.
            torch.manual_seed(hash((cursor.seed, step, world.rank // mesh_shape.tp)) % 2**32)
            starts, cursor = next_starts(cursor, len(tokens), config.batch_size)
            batch = gather(tokens, mesh_shape.local_batch(starts, world.rank), window)
            # Gradients are averaged over ranks, so a rank with more rows must weigh more.
            weight = mesh_shape.dp_size / (config.batch_size * window)
            loss = token_losses(wrapped, batch, world.device).sum() * weight
            probe.log("loss", loss)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

            is_last = step + 1 == config.max_steps
            if step % report_every == 0 or is_last:
                total = loss.detach().clone()
                dist.all_reduce(total)
                seconds, mean = time.monotonic() - started, total.item() / world.size
                world.say(f"step {step:>4}/{config.max_steps}  loss {mean:.4f}  {seconds:.1f} s")
            every = config.save_every
            if every != 0 and (is_last or (every and (step + 1) % every == 0)):
                progress = Progress(probe.attempt, step + 1, cursor)
                path = save_checkpoint(
                    folder.checkpoints, model, optimizer, progress, source, world
                )
                probe.checkpoint(path)
                world.say(f"saved {path}")
