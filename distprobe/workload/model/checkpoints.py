"""The built-in trainer's checkpoints: whole tensors, so that any world size can resume them."""

import logging
import shutil
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from distprobe.format.digest import sha256_of
from distprobe.format.errors import InputError
from distprobe.workload.config import GptSizes
from distprobe.workload.data.batches import LoaderState
from distprobe.workload.data.token_files import (
    MANIFEST,
    manifest_tokenizer,
    read_manifest,
    staging_folder,
)
from distprobe.workload.data.tokenizer import Tokenizer
from distprobe.workload.records import read_record, write_record
from distprobe.workload.world import World

TRAINER_STATE = "trainer.json"
WEIGHTS = "model.safetensors"
OPTIMIZER = "optimizer.npz"


@dataclass(frozen=True)
class Progress:
    attempt: int
    # Steps finished, which is also the number of the next one.
    step: int
    cursor: LoaderState


@dataclass(frozen=True)
class TrainerState:
    """`trainer.json`."""

    progress: Progress
    gpt: GptSizes | None
    # Of the weights, the optimizer state and the token manifest, which has the tokenizer's.
    sha256: dict[str, str]


def read_trainer_state(checkpoint: Path) -> TrainerState | None:
    """The trainer's record of a checkpoint folder, or None if another trainer wrote it."""
    ours = (checkpoint / TRAINER_STATE).is_file()
    return read_record(TrainerState, checkpoint / TRAINER_STATE) if ours else None


def latest_checkpoint(checkpoints: Path) -> Path | None:
    """The last checkpoint of the last attempt that saved one."""
    saves = []
    for path in checkpoints.glob(f"step-*/{TRAINER_STATE}"):
        progress = read_record(TrainerState, path).progress
        saves.append((progress.attempt, progress.step, path.parent))
    return max(saves)[2] if saves else None


def is_unchanged(checkpoint: Path, trainer_state: TrainerState, name: str) -> bool:
    return sha256_of(checkpoint / name) == trainer_state.sha256.get(name)


def checked_tokenizer(checkpoint: Path, trainer_state: TrainerState) -> Tokenizer:
    """Follow the hashes from a checkpoint to its token manifest, and on to its tokenizer."""
    if not is_unchanged(checkpoint, trainer_state, MANIFEST):
        raise InputError(
            f"the token manifest {checkpoint / MANIFEST} is not the one whose SHA-256 "
            f"{TRAINER_STATE} records; restore it from the run's tokens folder"
        )
    return manifest_tokenizer(checkpoint)


def _full_tensor(tensor: Tensor, world: World) -> Tensor:
    """Gather a DTensor onto the CPU of rank 0. Every rank must call it; the others get nothing."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        # On a 2-D mesh each rank would print advice on tuning a gather that runs once per save.
        logger = logging.getLogger("torch.distributed.tensor")
        level = logger.level
        logger.setLevel(logging.ERROR)
        tensor = tensor.full_tensor()
        logger.setLevel(level)
    return tensor.cpu().contiguous() if world.rank == 0 else torch.empty(0)


def _publish(staged: Path, progress: Progress) -> Path:
    name = f"step-{progress.step:06d}"
    if not (staged.parent / name).exists():
        with suppress(OSError):
            return staged.rename(staged.parent / name)
    return staged.rename(staged.parent / f"{name}-attempt-{progress.attempt:04d}")


def save_checkpoint(
    checkpoints: Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    progress: Progress,
    tokens: Path,
    world: World,
) -> Path:
    """Save into a new folder under `checkpoints`, and return it. Call it on every rank."""
    # A tied weight is saved once, under its first name.
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    weights = {name: _full_tensor(tensor, world) for name, tensor in unique.values()}
    state = {
        f"{name}/{slot}": _full_tensor(value, world).numpy()
        for name, parameter in model.named_parameters()
        for slot, value in optimizer.state.get(parameter, {}).items()
    }

    def write() -> Path:
        with staging_folder(checkpoints) as staged:
            (staged / WEIGHTS).write_bytes(save(weights, metadata={"format": "pt"}))
            np.savez(staged / OPTIMIZER, **state)  # type: ignore[arg-type]
            for name in [MANIFEST, *read_manifest(tokens).tokenizer.sha256]:
                shutil.copyfile(tokens / name, staged / name)
            if save_config := getattr(getattr(model, "config", None), "save_pretrained", None):
                save_config(staged)
            sizes = getattr(model, "sizes", None)
            hashes = {name: sha256_of(staged / name) for name in (WEIGHTS, OPTIMIZER, MANIFEST)}
            trainer_state = TrainerState(
                progress, sizes if isinstance(sizes, GptSizes) else None, hashes
            )
            write_record(staged / TRAINER_STATE, trainer_state)
            return _publish(staged, progress)

    return world.on_first_rank(write)


def _placed_like(parameter: Tensor, value: Tensor) -> Tensor:
    value = value.to(parameter.device)
    if not isinstance(parameter, DTensor):
        return value
    return distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)


def restore_optimizer(checkpoint: Path, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    """Give each rank its pieces of the saved optimizer state."""
    parameters = dict(model.named_parameters())
    try:
        with np.load(checkpoint / OPTIMIZER, allow_pickle=False) as saved:
            for key in saved:
                name, _, slot = key.rpartition("/")
                if (parameter := parameters.get(name)) is not None:
                    value = torch.from_numpy(saved[key])
                    state = optimizer.state[parameter]
                    state[slot] = value if slot == "step" else _placed_like(parameter, value)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"cannot read {checkpoint / OPTIMIZER} ({error}); resume from another checkpoint"
        ) from None
