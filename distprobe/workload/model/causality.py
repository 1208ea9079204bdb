"""Tells whether a model predicts each token from the tokens before it alone."""

from typing import Any

import torch
from torch import Tensor, nn

from distprobe.workload.model.loading import is_declared_causal, logits_of


def _logits(model: nn.Module, tokens: Tensor) -> Tensor:
    # Both calls get the same random numbers, in case the model draws some even in eval mode.
    with torch.no_grad(), torch.random.fork_rng([tokens.device] if tokens.is_cuda else []):
        return logits_of(model(tokens))


def why_not_causal(model: nn.Module, tokens: Tensor) -> str | None:
    """The evidence that a model in eval mode is not causal, or None if there is none.

    `tokens` is one sequence that the model accepts. Its second half is changed, and the logits of
    the first half must stay as they were, to rounding.
    """
    inner: Any = model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
    if not is_declared_causal(inner):
        return f"it is a {type(inner).__name__.removeprefix('FSDP')}"
    half, changed = len(tokens) // 2, tokens.clone()
    if not half:
        return None
    # A smaller id is always in the vocabulary.
    changed[half:] = (tokens[half:] - 1).abs()
    before, after = _logits(model, tokens[None]), _logits(model, changed[None])
    if before.shape[1] != len(tokens):
        return None
    moved = (before[0].float() - after[0].float()).nan_to_num(0, 0, 0).norm(dim=-1)
    # Rounding may differ: a mixture of experts batches the earlier tokens with the later ones.
    dtypes = [p.dtype for p in model.parameters() if p.is_floating_point()]
    rounding = max(torch.finfo(dtype).eps for dtype in (torch.float32, *dtypes)) ** 0.5
    if moved[:half].max() > rounding * moved[half:].max():
        return "its logits change when later tokens do"
    return None
