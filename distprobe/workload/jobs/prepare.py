"""The steps that training and evaluation share: tokenizing, the window's length and the loss."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distprobe.format.errors import ConfigError, InputError
from distprobe.workload.config import MAX_DEFAULT_WINDOW, DataConfig
from distprobe.workload.data.corpus import Split
from distprobe.workload.data.corpus_files import CorpusFiles, find_corpus_files
from distprobe.workload.data.token_files import (
    check_hashes,
    is_token_folder,
    job_tokens,
    manifest_tokenizer,
)
from distprobe.workload.data.tokenizer import Tokenizer
from distprobe.workload.model.loading import context_length, logits_of
from distprobe.workload.world import World

if TYPE_CHECKING:
    from distprobe import Probe

# `distprobe.attach`, with the user's keys filled in.
Attach = Callable[..., "Probe"]


def prepare_tokens(
    data: DataConfig,
    splits: Callable[[DataConfig, CorpusFiles], Mapping[str, Split]],
    tokenizer: Tokenizer | None,
    run: Path,
    world: World,
) -> tuple[Path, Tokenizer]:
    """The job's token folder, which the first rank checks or builds, and its tokenizer."""

    def build() -> Path:
        files = find_corpus_files(data)
        for line in files.left_out_lines():
            world.say(line)
        return job_tokens(run / "tokens", splits(data, files), tokenizer, data)

    if not (data.path and is_token_folder(data.path)):
        folder = world.on_first_rank(build)
        return folder, tokenizer or manifest_tokenizer(folder)
    folder = data.path
    world.on_first_rank(lambda: check_hashes(folder))
    own = manifest_tokenizer(folder)
    if tokenizer and not tokenizer.same_as(own):
        raise InputError(
            f"the tokens in {folder} were not made with the model's tokenizer {tokenizer.path}; "
            "give the text as data.path"
        )
    return folder, own


def choose_window(wanted: int | None, model: nn.Module) -> int:
    context = context_length(model)
    if wanted and context and wanted > context:
        raise ConfigError(f"data.window={wanted} is over the model's context of {context} tokens")
    return wanted or min(context or MAX_DEFAULT_WINDOW, MAX_DEFAULT_WINDOW)


def token_losses(model: nn.Module, batch: tuple[Tensor, Tensor], device: torch.device) -> Tensor:
    """The cross-entropy of each target, in at least float32."""
    inputs, targets = (tensor.to(device) for tensor in batch)
    logits = logits_of(model(inputs))
    if logits.shape[:2] != targets.shape:
        raise ConfigError(
            f"the model returned {list(logits.shape)} for tokens of {list(targets.shape)}; "
            "it must give logits for every position"
        )
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
    return losses.view_as(targets)
