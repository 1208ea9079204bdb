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
from distprobe.workload.batches import Cursor, count_windows, gather, next_starts
from distprobe.workload.config import JobConfig
from distprobe.workload.corpus import corpus_splits
from distprobe.workload.job import Attach, choose_window, prepare_tokens, token_losses
from distprobe.workload.models import Origin, find_origin, load_model
from distprobe.workload.parallel import parallelize, plan_grid
from distprobe.workload.saves import Progress, latest_save, restore_optimizer, write_save
from distprobe.workload.token_files import map_tokens, read_manifest
from distprobe.workload.world import World, world_size


def check_train(job: JobConfig) -> None:
    """Refuse what can be refused before any rank has started."""
    dp_size = plan_grid(job.parallel, world_size()).dp_size
    if job.train.batch_size < dp_size:
        raise ConfigError(
            f"train.batch_size={job.train.batch_size} is shared by {dp_size} data-parallel ranks, "
            f"and each needs a sequence; use train.batch_size={dp_size} or more"
        )


def _is_restart() -> bool:
    counts = (os.environ.get(f"{name}_RESTART_COUNT", "0") for name in ("TORCHELASTIC", "SLURM"))
    return any(count not in ("", "0") for count in counts)


def _first_cursor(job: JobConfig, origin: Origin, tokens: Path, window: int) -> Cursor:
    """Where the data starts: where the checkpoint left off, if it is the same data."""
    if not (origin.checkpoint and origin.record):
        return Cursor(job.train.seed, window)
    saved = origin.record.progress.cursor
    then, now = (read_manifest(f).splits.get("train") for f in (origin.checkpoint, tokens))
    if then != now and not job.data.path:
        raise InputError(
            f"{origin.checkpoint} was trained on other data than this; give the data keys of its "
            "run, or its run's tokens folder as data.path"
        )
    return saved if then == now and saved.window == window else Cursor(saved.seed, window)


def _settle_buckets(model: nn.Module, batch: tuple[Tensor, Tensor], world: World) -> None:
    """DDP regroups gradients after its first backward, and so changes how their sums round.

    A resumed job gets that over with, to continue bit for bit.
    """
    if isinstance(model, nn.parallel.DistributedDataParallel):
        token_losses(model, batch, world.device).sum().backward()
        model.zero_grad()


def run_train(job: JobConfig, folder: RunFolder, attach: Attach, world: World) -> None:
    config, grid = job.train, plan_grid(job.parallel, world.size)
    own_save = world.on_first_rank(lambda: _is_restart() and latest_save(folder.checkpoints))
    origin = find_origin(replace(job, checkpoint=own_save) if own_save else job)
    resumed = origin.record.progress if origin.record else None
    first_step = resumed.step if resumed else 0
    if first_step >= config.max_steps:
        done = f"{origin.checkpoint} has finished {first_step} steps already"
        if own_save:
            world.say(done)
            return
        raise ConfigError(f"{done}; set train.max_steps, which counts from step 0, above that")

    source, tokenizer = prepare_tokens(
        job.data, corpus_splits, origin.tokenizer, folder.root, world
    )
    tokens = map_tokens(source, "train")[: job.data.max_tokens]
    model, notes = load_model(origin, tokenizer, config.seed)
    window = choose_window(job.data.window or (resumed.cursor.window if resumed else None), model)
    count_windows(len(tokens), window)
    cursor = _first_cursor(job, origin, source, window)
    n_parameters = sum(parameter.numel() for parameter in model.parameters())
    wrapped = parallelize(model.train(), grid, world)
    # One fused call cannot take both DTensors and the parameters that tp leaves whole.
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, betas=(0.9, 0.95), foreach=False)
    if origin.checkpoint and resumed:
        restore_optimizer(origin.checkpoint, model, optimizer)
        _settle_buckets(wrapped, gather(tokens, np.zeros(1, int), window), world)
        data = "" if cursor == resumed.cursor else "; the data is new, and is read from its start"
        notes.append(f"resuming {origin.checkpoint} at step {first_step}{data}")

    with attach(wrapped, optimizer, start_step=first_step) as probe:
        for line in notes:
            world.say(line)
        world.say(
            f"training {n_parameters:,} parameters on {len(tokens):,} tokens, "
            f"{config.batch_size} x {window} a step, {grid}, {world.device.type}"
        )
        report_every = min(max(config.max_steps // 10, 1), 100)
        started = time.monotonic()
        for step in range(first_step, config.max_steps):
            # Dropout, in a model that has it, then needs no saved state either.
            torch.manual_seed(hash((cursor.seed, step, world.rank // grid.tp)) % 2**32)
            starts, cursor = next_starts(cursor, len(tokens), config.batch_size)
            batch = gather(tokens, grid.share(starts, world.rank), window)
            # Gradients are averaged over ranks, so a rank with more rows must weigh more.
            weight = grid.dp_size / (config.batch_size * window)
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
                path = write_save(folder.checkpoints, model, optimizer, progress, source, world)
                probe.checkpoint(path)
                world.say(f"saved {path}")
