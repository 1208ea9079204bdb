"""Continues one prompt, a token at a time."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from distprobe.workload.data.tokenizer import Tokenizer
from distprobe.workload.model.loading import logits_of

Stop = Literal["eos", "token_limit", "context_limit", "non_finite"]


@dataclass(frozen=True)
class TextGenerator:
    """A language model with its tokenizer, and the limits on how many tokens it generates."""

    model: nn.Module
    tokenizer: Tokenizer
    device: torch.device
    context: int | None
    max_new_tokens: int

    @property
    def eos_ids(self) -> set[int]:
        # Chat models end on several ids, which only their generation config lists.
        more = getattr(getattr(self.model, "generation_config", None), "eos_token_id", None)
        ids = [self.tokenizer.special_ids["eos"], *(more if isinstance(more, list) else [more])]
        return {number for number in ids if number is not None}


def greedy(logits: Tensor) -> int:
    return int(logits.argmax())


def sampler(temperature: float, top_k: int, top_p: float, seed: int) -> Callable[[Tensor], int]:
    """Draws from the `top_k` likeliest tokens, then from the fewest of those that hold `top_p`."""
    if temperature == 0:
        return greedy
    generator = torch.Generator().manual_seed(seed)

    def sample(logits: Tensor) -> int:
        values, ids = logits.double().topk(min(top_k or len(logits), len(logits)))
        probabilities = ((values - values[0]) / temperature).softmax(0)
        probabilities[1:][probabilities.cumsum(0)[:-1] >= top_p] = 0
        return int(ids[torch.multinomial(probabilities, 1, generator=generator)])

    return sample


@torch.no_grad()
def next_logits(lm: TextGenerator, ids: list[int], cache: Any = None) -> tuple[Tensor, Any]:
    """The logits after `ids`, and the cache, if the model keeps one, for the call after this."""
    options = {}
    if {"past_key_values", "use_cache"} <= inspect.signature(lm.model.forward).parameters.keys():
        options = {"past_key_values": cache, "use_cache": True}
    tokens = torch.tensor([ids if cache is None else ids[-1:]], device=lm.device)
    output = lm.model(tokens, **options)
    cache = getattr(output, "past_key_values", None) if options else None
    return logits_of(output)[0, -1].float().cpu(), cache


def allowed(lm: TextGenerator, logits: Tensor) -> Tensor:
    """`logits` with pad, unk, bos and the embedding's spare rows ruled out."""
    logits = logits[: lm.tokenizer.vocab_size].clone()
    for number in set(lm.tokenizer.special_ids.values()) - lm.eos_ids:
        if number is not None and number < len(logits):
            logits[number] = -math.inf
    return logits


def continue_ids(
    lm: TextGenerator, prompt: list[int], choose: Callable[[Tensor], int]
) -> tuple[list[int], Stop]:
    """The new ids, without EOS, and why there are no more."""
    new: list[int] = []
    cache = None
    while len(new) < lm.max_new_tokens:
        if lm.context and len(prompt) + len(new) >= lm.context:
            return new, "context_limit"
        logits, cache = next_logits(lm, prompt + new, cache)
        logits = allowed(lm, logits)
        if not logits.max().isfinite():
            return new, "non_finite"
        if (token := choose(logits)) in lm.eos_ids:
            return new, "eos"
        new.append(token)
    return new, "token_limit"
