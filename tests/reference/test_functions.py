"""The reference functions against NumPy formulas and torch's own operations."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import distprobe
from distprobe import reference as R

MASK = torch.tensor([[1, 0, 1, 1], [1, 1, 0, 0], [0, 1, 1, 1]], dtype=torch.bool)


def draw(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def attend(q, k, v, bias, scale):
    group = q.shape[1] // k.shape[1]
    heads = [
        softmax(np.einsum("bid,bjd->bij", q[:, h], k[:, h // group]) * scale + bias)
        @ v[:, h // group]
        for h in range(q.shape[1])
    ]
    return np.stack(heads, 1)


def turned(first, second, angle):
    """Pairs as complex numbers, turned by `angle`."""
    z = (first + 1j * second) * np.exp(1j * angle)
    return z.real, z.imag


def gelu_tanh(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


HIDDEN = np.where(MASK.numpy(), 0, -np.inf)
CAUSAL = np.triu(np.full((3, 4), -np.inf), 1)
QKV = [(2, 4, 3, 5), (2, 2, 4, 5), (2, 2, 4, 2)]
# The reference, the same in NumPy, torch's own, and the shapes of the inputs.
CASES = {
    "linear": (
        R.linear,
        lambda x, w, b: np.einsum("bti,oi->bto", x, w) + b,
        F.linear,
        [(2, 3, 4), (5, 4), (5,)],
    ),
    "matmul": (
        R.matmul,
        lambda a, b: np.einsum("bij,jk->bik", a, b),
        torch.matmul,
        [(2, 3, 4), (4, 5)],
    ),
    "permute first": (
        lambda x: R.permute_reshape(x, (2, 0, 1), (4, 6)),
        lambda x: np.transpose(x, (2, 0, 1)).reshape(4, 6),
        lambda x: x.movedim(2, 0).flatten(1),
        [(2, 3, 4)],
    ),
    "reshape first": (
        lambda x: R.permute_reshape(x, (1, 0), (6, 4), permute_first=False),
        lambda x: x.reshape(6, 4).T,
        lambda x: x.flatten(0, 1).t(),
        [(2, 3, 4)],
    ),
    "gelu": (R.gelu, lambda x: x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2, F.gelu, [(9,)]),
    "gelu tanh": (lambda x: R.gelu(x, "tanh"), gelu_tanh, nn.GELU("tanh"), [(9,)]),
    "gelu sigmoid": (
        lambda x: R.gelu(x, "sigmoid"),
        lambda x: x / (1 + np.exp(-1.702 * x)),
        lambda x: F.silu(1.702 * x) / 1.702,
        [(9,)],
    ),
    "swiglu": (
        R.swiglu,
        lambda a, b: a / (1 + np.exp(-a)) * b,
        lambda a, b: F.silu(a) * b,
        [(2, 3), (2, 3)],
    ),
    "swiglu halves": (
        lambda x: R.swiglu(x, dim=0),
        lambda x: x[:2] / (1 + np.exp(-x[:2])) * x[2:],
        lambda x: F.silu(x[:2]) * x[2:],
        [(4, 3)],
    ),
    "layer_norm": (
        lambda x, w, b: R.layer_norm(x, (3, 4), w, b, 0.1),
        lambda x, w, b: (
            (x - x.mean((1, 2), keepdims=True)) / np.sqrt(x.var((1, 2), keepdims=True) + 0.1) * w
            + b
        ),
        lambda x, w, b: F.layer_norm(x, (3, 4), w, b, 0.1),
        [(2, 3, 4), (3, 4), (3, 4)],
    ),
    "rms_norm": (
        lambda x, w: R.rms_norm(x, 4, w, 0.1),
        lambda x, w: x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * w,
        lambda x, w: F.rms_norm(x, (4,), w, 0.1),
        [(3, 4), (4,)],
    ),
    "rotary halves, with a rest": (
        lambda x, a: R.rotary_embedding(x, a.double().cos().tile(2), a.double().sin().tile(2)),
        lambda x, a: np.concatenate([*turned(x[..., :2], x[..., 2:4], a), x[..., 4:]], -1),
        None,
        [(2, 3, 5), (3, 2)],
    ),
    "rotary interleaved": (
        lambda x, a: R.rotary_embedding(
            x,
            *(f(a.double().repeat_interleave(2, -1)) for f in (torch.cos, torch.sin)),
            interleaved=True,
        ),
        lambda x, a: np.stack(turned(x[..., ::2], x[..., 1::2], a), -1).reshape(x.shape),
        lambda x, a: torch.view_as_real(
            torch.view_as_complex(x.unflatten(-1, (2, 2))) * torch.polar(torch.ones_like(a), a)
        ).flatten(-2),
        [(2, 3, 4), (3, 2)],
    ),
    "softmax": (
        lambda x: R.scaled_masked_softmax(x, MASK, 0.3),
        lambda x: softmax(x * 0.3 + HIDDEN),
        lambda x: (x * 0.3).masked_fill(~MASK, -math.inf).softmax(-1),
        [(2, 3, 4)],
    ),
    "attention masked": (
        lambda *x: R.attention(*x, MASK, scale=0.7),
        lambda *x: attend(*x, HIDDEN, 0.7),
        lambda *x: F.scaled_dot_product_attention(*x, MASK, scale=0.7, enable_gqa=True),
        QKV,
    ),
    "attention causal": (
        lambda *x: R.attention(*x, causal=True),
        lambda *x: attend(*x, CAUSAL, 5**-0.5),
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=True, enable_gqa=True),
        QKV,
    ),
    "attention with a bias": (
        R.attention,
        lambda *x: attend(*x, 5**-0.5),
        lambda *x: F.scaled_dot_product_attention(*x, enable_gqa=True),
        [*QKV, (3, 4)],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_narrow_inputs_give_the_float64_result_of_numpy(name):
    function, formula, _, shapes = CASES[name]
    inputs = draw(*shapes, dtype=torch.bfloat16)
    result = function(*inputs)
    assert result.dtype == torch.float64
    expected = formula(*(x.double().numpy() for x in inputs))
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-12, atol=1e-14)


@pytest.mark.parametrize("name", CASES)
def test_gradients_match_finite_differences_and_torch(name):
    function, _, fused, shapes = CASES[name]
    inputs = [x.requires_grad_() for x in draw(*shapes)]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    if fused is not None:
        ours, theirs = function(*inputs), fused(*inputs)
        (weights,) = draw(ours.shape)
        torch.testing.assert_close(
            [ours, *torch.autograd.grad(ours, inputs, weights)],
            [theirs, *torch.autograd.grad(theirs, inputs, weights)],
            rtol=1e-10,
            atol=1e-12,
        )


def test_a_row_that_is_all_masked_gives_zeros_and_finite_gradients():
    (x,) = (x.requires_grad_() for x in draw((2, 3)))
    result = R.scaled_masked_softmax(x, torch.tensor([[False] * 3, [True] * 3]))
    (gradient,) = torch.autograd.grad(result.square().sum(), x)
    assert result[0].tolist() == gradient[0].tolist() == [0, 0, 0]
    torch.testing.assert_close(result[1], x[1].softmax(0))


def test_rms_norm_has_the_default_eps_of_torch():
    (x,) = draw((2, 8), dtype=torch.float32)
    torch.testing.assert_close(R.rms_norm(x * 1e-4).float(), F.rms_norm(x * 1e-4, (8,)))


def test_adamw_steps_match_torch_and_the_closed_form_of_the_first():
    start, *gradients = draw(*[(5,)] * 4)
    keys = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.3}
    param = nn.Parameter(start.clone())
    optimizer = torch.optim.AdamW([param], **keys)
    ours = (start, torch.zeros(5), torch.zeros(5))
    for step, gradient in enumerate(gradients, 1):
        ours = R.adamw_step(ours[0], gradient, *ours[1:], step, **keys)
        param.grad = gradient
        optimizer.step()
        state = optimizer.state[param]
        torch.testing.assert_close(ours, (param.data, state["exp_avg"], state["exp_avg_sq"]))
        if step == 1:
            g = gradient.numpy()
            np.testing.assert_allclose(ours[0], start.numpy() * 0.97 - 0.1 * g / (abs(g) + 0.01))
    inputs = [x.clone().requires_grad_() for x in (start, gradient, *ours[1:])]
    assert torch.autograd.gradcheck(lambda *x: R.adamw_step(*x, 4, **keys), inputs)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: R.gelu(x, "quick"), "'none', 'tanh' or 'sigmoid'"),
        (lambda x: R.swiglu(x), "cannot halve"),
        (lambda x: R.layer_norm(x, 4), "last sizes of the input"),
        (lambda x: R.rms_norm(x, x[0, 0]), "normalized_shape is a tensor"),
        (lambda x: R.rotary_embedding(x, x, x), "must be even"),
        (lambda x: R.attention(x, x[:2], x[:2]), "cannot be grouped"),
        (lambda x: R.adamw_step(x, x, x, x, 0), "first step is 1"),
        (lambda x: R.register_reference(nn.ReLU(), abs), "not an instance of ReLU"),
        (lambda x: R.register_reference(nn.ReLU, "abs"), "give a function"),
    ],
)
def test_a_wrong_argument_is_explained(call, message):
    with pytest.raises(distprobe.ConfigError, match=message):
        call(torch.ones(3, 3, 3))


def test_registering_twice_warns():
    class Mine(nn.Module):
        pass

    distprobe.register_reference(Mine, abs)
    with pytest.warns(distprobe.DistprobeWarning, match="Mine already has a reference"):
        distprobe.register_reference(Mine, abs)


def test_the_functions_are_reachable_after_a_bare_import():
    code = "import distprobe; print(distprobe.reference.gelu.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gelu\n"
