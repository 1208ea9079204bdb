"""The operations of `workload=ops`: torch's own form of each, its reference, and its inputs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from distprobe import reference

_BATCH, _HEADS = 2, 4


@dataclass(frozen=True)
class OpCase:
    fused: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    # The shapes of its inputs, which are drawn from a normal distribution.
    shapes: tuple[tuple[int, ...], ...]


def _mask(like: Tensor) -> Tensor:
    """An irregular attention mask in which every query attends to at least one key."""
    places = torch.arange(like.shape[-2], device=like.device)
    return (places[:, None] + 2 * places) % 3 != 0


def _rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.addcmul(x * cos, torch.cat([-second, first], -1), sin)


def _swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def cases(size: int) -> dict[str, OpCase]:
    """The operations on inputs `size` wide. Each looks torch's function up as it is called."""
    rows, square, row = (_BATCH, size // 2, size), (size, size), (size,)
    length, width = size // 2, size // _HEADS
    heads, fewer = (_BATCH, _HEADS, length, width), (_BATCH, _HEADS // 2, length, width)
    return {
        "linear": OpCase(lambda *x: F.linear(*x), reference.linear, (rows, square, row)),
        "matmul": OpCase(lambda *x: torch.matmul(*x), reference.matmul, (rows, (_BATCH, *square))),
        "permute_reshape": OpCase(
            lambda x: x.permute(0, 2, 1, 3).reshape(rows),
            lambda x: reference.permute_reshape(x, (0, 2, 1, 3), rows),
            (heads,),
        ),
        "gelu": OpCase(lambda x: F.gelu(x), reference.gelu, (rows,)),
        "gelu_tanh": OpCase(
            lambda x: F.gelu(x, approximate="tanh"), lambda x: reference.gelu(x, "tanh"), (rows,)
        ),
        "gelu_sigmoid": OpCase(
            lambda x: x * torch.sigmoid(1.702 * x), lambda x: reference.gelu(x, "sigmoid"), (rows,)
        ),
        "swiglu": OpCase(_swiglu, reference.swiglu, (rows,)),
        "layer_norm": OpCase(
            lambda x, weight, bias: F.layer_norm(x, row, weight, bias),
            lambda x, weight, bias: reference.layer_norm(x, row, weight, bias),
            (rows, row, row),
        ),
        "rms_norm": OpCase(
            lambda x, weight: F.rms_norm(x, row, weight, 1e-6),
            lambda x, weight: reference.rms_norm(x, row, weight, 1e-6),
            (rows, row),
        ),
        "rotary_embedding": OpCase(
            _rotary, reference.rotary_embedding, (heads, heads[2:], heads[2:])
        ),
        "scaled_masked_softmax": OpCase(
            lambda x: F.softmax((x * 0.5).masked_fill(~_mask(x), -torch.inf), -1),
            lambda x: reference.scaled_masked_softmax(x, _mask(x), 0.5),
            ((_BATCH, *square),),
        ),
        "attention_masked": OpCase(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, _mask(q), scale=0.125),
            lambda q, k, v: reference.attention(q, k, v, _mask(q), scale=0.125),
            (heads, heads, heads),
        ),
        "attention_causal": OpCase(
            lambda q, k, v: F.scaled_dot_product_attention(
                q, k, v, is_causal=True, enable_gqa=True
            ),
            lambda q, k, v: reference.attention(q, k, v, causal=True),
            (heads, fewer, fewer),
        ),
    }
