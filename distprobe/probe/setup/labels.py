"""Counts a batch's labels, and measures how they line up with its tokens."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distprobe.probe.hooks.modules import Found
from distprobe.probe.setup.facts import Fact
from distprobe.probe.step.graph import Node, operation
from distprobe.probe.torch_private import node_setting, saved_tensor

# The label at position t is compared with the token at t plus each of these.
OFFSETS = (-2, -1, 0, 1, 2, 3, 4)
IGNORED = -100
_NO_TOKENS = re.compile(r"label|target|mask|pos|type|segment|^y$|^1$")
_CAUSAL_CLASS = re.compile(r"CausalLM|LMHead|GPT|Causal")
_MOST_ROWS, _MOST_SEQUENCES = 256, 4


def is_causal(model: nn.Module, nodes: Sequence[Node]) -> bool:
    """Whether the model seems to read its tokens from left to right."""
    for node in nodes:
        if operation(node).startswith("Scaled") and node_setting(node, "is_causal"):
            return True
    for module in model.modules():
        if _CAUSAL_CLASS.search(type(module).__name__) or vars(module).get("is_causal") is True:
            return True
        if isinstance(module, nn.RNNBase) and not module.bidirectional:
            return True
        for name, buffer in module.named_buffers(recurse=False):
            square = buffer.ndim > 1 and buffer.shape[-1] == buffer.shape[-2]
            if square and re.search("causal|tril|mask", name):
                return True
    return False


def _is_sequence(tensor: Any) -> bool:
    whole = type(tensor) is Tensor and tensor.dtype in (torch.int64, torch.int32)
    return whole and tensor.ndim == 2 and tensor.shape[1] > 2 and tensor.shape[0] > 0


def sequences(inputs: Found, nodes: Sequence[Node]) -> list[Tensor]:
    """The tensors that may be the tokens which the model read."""
    found = [tensor for slot, tensor in inputs if not _NO_TOKENS.search(slot.rpartition(".")[2])]
    looked_up = (saved_tensor(node, "indices") for node in nodes if operation(node) == "Embedding")
    return [t for t in (*found, *looked_up) if t is not None and _is_sequence(t)][:_MOST_SEQUENCES]


def _shifted(tokens: Tensor, offset: int, length: int, fill: int) -> Tensor:
    """The token at each of `length` positions plus `offset`, or `fill` beyond the ends."""
    margin = max(map(abs, OFFSETS))
    padded = nn.functional.pad(tokens, (margin, margin), value=fill)
    return padded[:, margin + offset :][:, :length]


def count_labels(labels: Tensor, ignored: int) -> Fact:
    counted, limits = labels != ignored, torch.iinfo(labels.dtype)
    return {
        "labels": labels.numel(),
        "ignore_index": ignored,
        "counted": counted.sum(),
        "lowest": torch.where(counted, labels, limits.max).min(),
        "highest": torch.where(counted, labels, limits.min).max(),
    }


def _ends(tokens: Tensor, labels: Tensor, counted: Tensor, mask: Tensor | None) -> Fact:
    """What becomes of each row's last token and of its padding, if labels are the next tokens."""
    width, length = tokens.shape[1], labels.shape[1]
    places = torch.arange(width, device=tokens.device)
    # The last position before the run of equal tokens that ends the row.
    before_run = torch.where(tokens != tokens[:, -1:], places, -1).amax(1, keepdim=True)
    if mask is None:
        last, padding = before_run, places > before_run + 1
    else:
        last, padding = torch.where(mask != 0, places, 0).amax(1, keepdim=True), mask == 0
    last = last.clamp(min=2)
    final, previous = tokens.gather(1, last), tokens.gather(1, last - 1)
    taught = counted.gather(1, (last - 1).clamp(max=length - 1))
    cut = (~taught & counted.gather(1, (last - 2).clamp(max=length - 1))).squeeze(1)
    padded = (last < width - 1).squeeze(1)
    filler = torch.where(padded, tokens[:, -1], -1).max()
    end = torch.where(cut, final.squeeze(1), -1).max()
    cut = cut & (final.squeeze(1) == end)
    on_padding = _shifted(padding.long(), 1, length, 0).bool() & padding[:, :length]
    if mask is None:
        on_padding &= labels == tokens[:, -1:]
    before_end = previous.squeeze(1)
    return {
        "has_mask": mask is not None,
        "end": end,
        "ends_cut": cut.sum(),
        "ends_taught": (counted & (labels == end)).sum(),
        "before_end_min": torch.where(cut, before_end, before_end.max()).min(),
        "before_end_max": torch.where(cut, before_end, -1).max(),
        "rows_short": (mask == 0).any(1).sum() if mask is not None else 0,
        "commonest_final": (final == final.T).sum(1).max(),
        "filler": filler,
        "rows_filled": (padded & (tokens[:, -1] == filler)).sum(),
        "filler_taught": (counted & (labels == filler)).sum(),
        "on_padding": (counted & on_padding).sum(),
    }


def _prompts(counted: Tensor, mask: Tensor | None) -> Fact:
    """In a batch that is padded on the left, the rows that have a masked prompt and the others."""
    if mask is None:
        return {}
    real = mask != 0
    length = min(counted.shape[1], real.shape[1] - 1)
    follows = (real[:, :-1] & real[:, 1:])[:, :length]
    prompted = (follows & ~counted[:, :length]).any(1)
    return {
        "rows_prompted": prompted.sum(),
        "rows_left_bare": (~real[:, 0] & ~prompted).sum(),
        "rows_whole_bare": (real[:, 0] & ~prompted).sum(),
    }


def alignment(tokens: Tensor, labels: Tensor, ignored: int, mask: Tensor | None) -> Fact | None:
    """How `labels` lie against `tokens`, or None if there is not one for each position."""
    rows, width = tokens.shape
    length, rest = divmod(labels.numel(), rows)
    if rest or length < 2 or not 0 <= width - length <= 2 or labels.device != tokens.device:
        return None
    tokens, labels = tokens[:_MOST_ROWS], labels.reshape(rows, length)[:_MOST_ROWS]
    if mask is not None:
        fits = mask.shape == (rows, width) and mask.device == tokens.device
        mask = mask[:_MOST_ROWS] if fits else None
    counted = labels != ignored
    moved = torch.stack([_shifted(tokens, offset, length, -1) for offset in OFFSETS])
    # Within a run of one token, such as padding, every offset would fit.
    telling = counted & (labels != labels.roll(1, 1))
    compared = (telling & (moved >= 0)).sum(2)
    equal = (telling & (moved == labels)).sum(2)
    following = OFFSETS.index(1)
    judged = compared[following] >= 4
    next_tokens = moved[following][:32]
    across = ((labels[:32, None] == next_tokens) & telling[:32, None]).sum(2).amax(1)
    return (
        {
            "rows": len(tokens),
            "width": width,
            "rows_unlabelled": (~counted.any(1)).sum(),
            "token_sum": tokens.sum(),
            "last_labelled": counted[:, width - 1 :].sum(),
            "before_last_labelled": counted[:, width - 2 : width - 1].sum(),
            "counted": counted.sum(),
            "compared": compared.sum(1),
            "equal": equal.sum(1),
            "rows_judged": judged.sum(),
            "rows_aligned": (judged & (equal[following] == compared[following])).sum(),
            "rows_astray": (judged & (2 * equal[following] < compared[following])).sum(),
            "rows_of_others": (
                judged[:32]
                & (across >= compared[following][:32])
                & (across > equal[following][:32])
            ).sum(),
        }
        | _ends(tokens, labels, counted, mask)
        | _prompts(counted, mask)
    )


def end_tokens(model: nn.Module) -> list[int]:
    """The ids that end a text, if the model has a configuration that says so."""
    ids = getattr(getattr(model, "config", None), "eos_token_id", None)
    return [each for each in (ids if isinstance(ids, list) else [ids]) if isinstance(each, int)]
