"""Runs a module's code on plain formulas, in place of fused functions and custom backwards."""

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from distprobe import reference
from distprobe.probe import torch_private
from distprobe.probe.hooks.nested import tensors_in
from distprobe.probe.patching import patch
from distprobe.probe.rerun.float64 import FOREIGN, CannotCheck, Float64

# After one of these, autograd's derivative of a Function's forward is not its true gradient.
_OPAQUE = re.compile(
    r"_*(array|bool|float(?=__)|argmax|argmin|ceil|detach|floor|item|numpy|round|sgn|sign|tolist"
    r"|trunc)_*"
)
_LEAVES_TORCH = ("__array__", "numpy", "tolist")


class _Context:
    """Stands in for a Function's `ctx`, while autograd works out the backward by itself."""

    def __init__(self, args: tuple[Any, ...]) -> None:
        self.needs_input_grad = tuple(getattr(arg, "requires_grad", False) for arg in args)

    def save_for_backward(self, *anything: Any) -> None:
        pass

    save_for_forward = set_materialize_grads = save_for_backward


class UnfusedMode(TorchFunctionMode):
    """Replaces fused torch functions with plain formulas, whose operators `Float64` then runs.

    `dtype` is the dtype of the module's real input.
    """

    def __init__(self, arithmetic: Float64, dtype: torch.dtype) -> None:
        super().__init__()
        self._arithmetic = arithmetic
        self._dtype = dtype
        self._opaque = False
        self._formulas: dict[str, Callable[..., Tensor]] = {
            "glu": _glu,
            "layer_norm": _layer_norm,
            "rms_norm": self._rms_norm,
            "scaled_dot_product_attention": _attention,
        }

    def known(self, module: nn.Module) -> Callable[..., Tensor] | None:
        """The reference for one of torch's own modules, whatever has replaced its kernel."""
        table: dict[Any, Callable[..., Tensor]] = {
            nn.Linear.forward: lambda m, input: reference.linear(input, m.weight, m.bias),
            nn.GELU.forward: lambda m, input: reference.gelu(input, m.approximate),
            nn.LayerNorm.forward: lambda m, input: reference.layer_norm(
                input, m.normalized_shape, m.weight, m.bias, m.eps
            ),
            nn.RMSNorm.forward: lambda m, x: self._rms_norm(x, m.normalized_shape, m.weight, m.eps),
        }
        return table.get(type(module).forward)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, arithmetic = getattr(func, "__name__", ""), self._arithmetic
        if name == "data_ptr":
            raise CannotCheck(FOREIGN)
        for device in ("cuda", "cpu"):
            if torch.is_autocast_enabled(device):
                arithmetic.trace.autocast = torch.get_autocast_dtype(device)
        if name in _LEAVES_TORCH and args[0].dtype == torch.float64:
            # Noise cannot be added to code outside torch, so it is added to the input.
            args = (arithmetic.disturb(args[0]), *args[1:]) if arithmetic.noisy else args
        result = self._formulas.get(name, func)(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and args and getattr(args[0], "requires_grad", False):
            # `.data`, `no_grad` and casts to integers, but not a mask or a new constant.
            cut = result.dtype != torch.bool and not result.requires_grad
            self._opaque |= cut and not (name.endswith("_like") or name.startswith("new_"))
        self._opaque |= bool(_OPAQUE.fullmatch(name))
        return result

    def _rms_norm(
        self, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
    ) -> Tensor:
        if eps is None and self._dtype != torch.float64:
            eps = 2.0**-23
        return reference.rms_norm(input, normalized_shape, weight, eps)

    def _differentiated(self, function: Any, args: tuple[Any, ...]) -> Any:
        """A custom Function's result, with autograd's derivative in place of its own backward.

        Returns None if the two are meant to differ, as in a straight-through estimator or a
        gradient reversal.
        """
        args = tuple(arg.clone() if isinstance(arg, Tensor) else arg for arg in args)
        context = [] if "setup_context" in vars(function) else [_Context(args)]
        outer, self._opaque = self._opaque, False
        try:
            result = function.forward(*context, *args)
        except Exception:
            return None
        finally:
            opaque, self._opaque = self._opaque, outer or self._opaque
        outputs = [output for _, output in tensors_in(result) if output.requires_grad]
        inputs = [arg for arg in args if isinstance(arg, Tensor) and arg.is_floating_point()]
        copies = any(torch.equal(output, arg) for output in outputs for arg in inputs)
        return None if opaque or copies or not outputs else result

    def _apply(self, function: Any, original: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        if torch.is_grad_enabled() and any(getattr(arg, "requires_grad", False) for arg in args):
            if (result := self._differentiated(function, args)) is not None:
                return result
            self._arithmetic.trace.trusted.add(function.__name__)
        return original()

    @contextmanager
    def running(self, trust_functions: bool) -> Iterator[None]:
        """Patch torch for the rerun of a forward. Other threads see torch unchanged."""
        thread = threading.get_ident()

        def real_finfo(finfo: Callable[..., Any], dtype: Any = None) -> Any:
            # Modules take epsilons and the fill of masks from the dtype of their input.
            ours = threading.get_ident() == thread and dtype == torch.float64
            return finfo(self._dtype if ours else dtype or torch.get_default_dtype())

        def apply(apply: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
            original = partial(apply, function, *args, **kwargs)
            ours = threading.get_ident() == thread and not (trust_functions or kwargs)
            return self._apply(function, original, args) if ours else original()

        with ExitStack() as stack, self:
            stack.callback(patch(torch_private.function_base(), "apply", apply))
            stack.callback(patch(torch, "finfo", real_finfo))
            if torch_private.has_compiled():
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield


def _glu(input: Tensor, dim: int = -1) -> Tensor:
    values, gate = input.chunk(2, dim)
    return values * gate.sigmoid()


def _layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    return reference.layer_norm(input, normalized_shape, weight, bias, eps)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    return reference.attention(query, key, value, attn_mask, causal=is_causal, scale=scale)
