"""Fused operations written out from their definitions, in float64.

Each takes tensors of any floating-point dtype and returns float64. Autograd gives the gradients.
None calls the fused kernel that it is a reference for.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from distprobe.format.errors import ConfigError


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None = None) -> Tensor:
    x = x if weight is None else x * weight.double()
    return x if bias is None else x + bias.double()


def _last_dims(x: Tensor, shape: int | Sequence[int] | None) -> tuple[int, ...]:
    sizes = x.shape[-1:] if shape is None else (shape,) if isinstance(shape, int) else shape
    if isinstance(sizes, Tensor) or tuple(x.shape[-len(sizes) :]) != tuple(sizes):
        found = "a tensor" if isinstance(sizes, Tensor) else list(sizes)
        raise ConfigError(
            f"normalized_shape is {found}; it must be the last sizes of the input, {list(x.shape)}"
        )
    return tuple(range(-len(sizes), 0))


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """The matrix product, broadcast as in `torch.matmul`."""
    return a.double() @ b.double()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`."""
    return _affine(matmul(x, weight.t()), None, bias)


def permute_reshape(
    x: Tensor, dims: Sequence[int], shape: Sequence[int], *, permute_first: bool = True
) -> Tensor:
    """Permute to `dims` and then reshape to `shape`, or the other way round."""
    if permute_first:
        return x.double().permute(*dims).reshape(*shape)
    return x.double().reshape(*shape).permute(*dims)


def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """GELU: exact (`none`), in its `tanh` form, or in the fast `sigmoid` form."""
    x = x.double()
    if approximate == "none":
        return x * (-x / math.sqrt(2)).erfc() / 2
    if approximate == "tanh":
        return x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh()) / 2
    if approximate == "sigmoid":
        return x * (1.702 * x).sigmoid()
    raise ConfigError(f"approximate is {approximate!r}; it takes 'none', 'tanh' or 'sigmoid'")


def swiglu(gate: Tensor, up: Tensor | None = None, *, dim: int = -1) -> Tensor:
    """`silu(gate) * up`. With one tensor, its halves along `dim` are the gate and the rest."""
    if up is None:
        if gate.shape[dim] % 2:
            raise ConfigError(f"swiglu cannot halve dimension {dim} of {list(gate.shape)}")
        gate, up = gate.chunk(2, dim)
    gate = gate.double()
    return gate * gate.sigmoid() * up.double()


def layer_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """LayerNorm over the last dimensions, by default one."""
    x = x.double()
    centred = x - x.mean(_last_dims(x, normalized_shape), keepdim=True)
    return _affine(rms_norm(centred, normalized_shape, eps=eps), weight, bias)


def rms_norm(
    x: Tensor,
    normalized_shape: int | Sequence[int] | None = None,
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """RMSNorm over the last dimensions. As in torch, `eps` defaults to float32's or float64's."""
    if eps is None:
        eps = 2.0**-52 if x.dtype == torch.float64 else 2.0**-23
    x = x.double()
    mean_square = x.square().mean(_last_dims(x, normalized_shape), keepdim=True)
    return _affine(x / (mean_square + eps).sqrt(), weight)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """`x * cos + rotate(x) * sin`, pairing the two halves of the last dimension or neighbours.

    `cos` and `sin` broadcast against `x`. If they are narrower, the rest of `x` is left as it is.
    """
    width = cos.shape[-1]
    if width % 2 or width > x.shape[-1]:
        raise ConfigError(
            f"cos is {width} wide; it must be even, and at most the input's {x.shape[-1]}"
        )
    x, rest = x.double().split([width, x.shape[-1] - width], -1)
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    return torch.cat([x * cos.double() + turned * sin.double(), rest], -1)


def _softmax_parts(
    x: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    """The numerators, and each row's denominator."""
    x = x.double() * scale
    if mask is not None:
        x = x.where(mask, -math.inf) if mask.dtype == torch.bool else x + mask.double()
    if causal:
        x = x.where(torch.ones(x.shape[-2:], dtype=torch.bool, device=x.device).tril(), -math.inf)
    top = x.detach().amax(-1, keepdim=True)
    empty = top.isneginf()
    weights = (x - top.masked_fill(empty, 0)).exp()
    return weights, weights.sum(-1, keepdim=True).masked_fill(empty, 1)


def scaled_masked_softmax(
    x: Tensor, mask: Tensor | None = None, scale: float = 1.0, *, causal: bool = False
) -> Tensor:
    """Softmax of `x * scale` over the last dimension. A row that is all masked gives zeros.

    A boolean `mask` is True where a position takes part, and any other is added. With `causal`,
    row i sees columns 0 to i.
    """
    weights, totals = _softmax_parts(x, mask, scale, causal)
    return weights / totals


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """Scaled dot-product attention on `[..., heads, length, width]`.

    Keys and values may have fewer heads, each serving a group of neighbouring query heads. Masks
    are those of `scaled_masked_softmax`, and `scale` defaults to `1 / sqrt(width)`.
    """

    def for_each_head(x: Tensor) -> Tensor:
        if min(query.ndim, x.ndim) < 3 or 1 in (query.shape[-3], x.shape[-3]):
            return x
        groups, left = divmod(query.shape[-3], x.shape[-3])
        if left:
            raise ConfigError(
                f"{query.shape[-3]} query heads cannot be grouped over {x.shape[-3]} key or value "
                "heads; the layout is [..., heads, length, width]"
            )
        return x.double().repeat_interleave(groups, -3)

    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, totals = _softmax_parts(matmul(query, for_each_head(key).mT), mask, scale, causal)
    # Dividing last, as flash kernels do, gives simulated rounding the same errors as theirs.
    return matmul(weights, for_each_head(value)) / totals


def adamw_step(
    param: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: float,
    *,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 1e-2,
) -> tuple[Tensor, Tensor, Tensor]:
    """`param`, `exp_avg` and `exp_avg_sq` after AdamW's step number `step`, counted from 1."""
    if step < 1:
        raise ConfigError(f"step is {step}; AdamW's first step is 1")
    first, second = betas
    grad = grad.double()
    exp_avg = first * exp_avg.double() + (1 - first) * grad
    exp_avg_sq = second * exp_avg_sq.double() + (1 - second) * grad.square()
    direction = exp_avg / (1 - first**step) / ((exp_avg_sq / (1 - second**step)).sqrt() + eps)
    return param.double() * (1 - lr * weight_decay) - lr * direction, exp_avg, exp_avg_sq
