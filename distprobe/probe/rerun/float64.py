"""Runs torch code in float64, exactly or with rounding simulated, and without side effects."""

import math
import random
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from distprobe.probe import torch_private

RANDOM = "it draws random numbers"
FOREIGN = "it calls a kernel from outside torch; give it a reference with register_reference"
OTHER_PATH = "it took another path when it was rerun"

# ATen operators by name. These move values and round none.
_EXACT = re.compile(
    r"_to_copy|_unsafe_view|cat|clone|copy|embedding|fill|index(_select)?|masked_fill|neg|repeat"
    r"|(select|slice)_backward|stack|where|zero|.*_like"
)
# Autocast and TF32 run these in a lower precision.
_PRODUCTS = re.compile(r".*(mm|mv|dot|convolution|attention|rnn).*|_trilinear")
# A tiny change of the input can make these jump.
_STEPS = re.compile(r"ceil|floor|floor_divide|round|sgn|sign|trunc")
_KINKS = re.compile(r"(leaky_relu|threshold)_backward")
# These add term by term in the tensor's own dtype, however narrow.
_SCATTERS = re.compile(r"index_add|index_put|scatter_add|.*(embedding|_pad|upsample).*backward")


class CannotCheck(BaseException):
    """Raised with the reason why a module or an optimizer cannot be checked.

    It is a BaseException, so that an `except Exception` in the module's code cannot swallow it.
    """


@dataclass
class Trace:
    """What the exact float64 run learns about a computation, for the noisy runs to use."""

    # The dtypes that the real computation went through.
    dtypes: set[torch.dtype]
    autocast: torch.dtype | None = None
    # Kernels in float32 and float64 give up a few bits for speed, so their rounding error is
    # multiplied by this.
    slack: int = 64
    tf32: bool = False
    # The results of comparisons, sorts and roundings, and whether noise has changed any.
    choices: list[Any] = field(default_factory=list)
    unstable: bool = False
    # The largest finite magnitude of each step of a noisy run.
    peaks: list[Tensor] = field(default_factory=list)
    # The custom autograd Functions whose own backward had to be trusted.
    trusted: set[str] = field(default_factory=set)

    @property
    def dtype(self) -> torch.dtype:
        return max(self.dtypes, key=lambda dtype: _FINFO(dtype).eps)

    @property
    def unit(self) -> float:
        """The relative error of one operation."""
        unit = _FINFO(self.dtype).eps / 2 * (self.slack if self.dtype.itemsize >= 4 else 1)
        return max(unit, 2.0**-10 if self.tf32 else 0)

    @property
    def smallest(self) -> float:
        """The spacing of values near zero. Only float16 and below keep subnormals everywhere."""
        infos = map(_FINFO, self.dtypes)
        return max(info.tiny * (info.eps if info.tiny > 1e-30 else 1) for info in infos)

    @property
    def largest(self) -> float:
        return min(_FINFO(dtype).max for dtype in self.dtypes)


# A rerun replaces torch.finfo for a moment.
_FINFO = torch.finfo


def _each(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _each(member, change) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_each(member, change) for member in value)
    return change(value)


def _tensors(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _each(value, lambda member: isinstance(member, Tensor) and found.append(member))  # type: ignore[func-returns-value]
    return found


def _is_real(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.layout == torch.strided


def _addresses(value: Any) -> set[int]:
    dense = (t for t in _tensors(value) if t.layout == torch.strided and t.numel())
    return {tensor.untyped_storage().data_ptr() for tensor in dense}


def widest(dtype: torch.dtype) -> torch.dtype:
    return torch.complex128 if dtype.is_complex else torch.float64


def _float32_precision(device: str, product: bool) -> str:
    """What torch has been allowed to use in place of float32: `tf32`, `bf16` or neither."""
    backends: Any = torch.backends
    if device == "cuda":
        old = backends.cuda.matmul if product else backends.cudnn
        new = old if product else getattr(old, "conv", None)
        return getattr(new, "fp32_precision", None) or ("tf32" if old.allow_tf32 else "")
    new = getattr(backends.mkldnn, "matmul" if product else "conv", None)
    if precision := getattr(new, "fp32_precision", None):
        return str(precision)
    return "bf16" if product and torch.get_float32_matmul_precision() == "medium" else ""


class Float64(torch_private.QuietDispatchMode):
    """Runs every operator in float64. With a `seed`, it adds noise to inputs as rounding would.

    The spread of such noisy runs estimates the error that the real dtype explains, including where
    terms cancel.
    """

    def __init__(self, trace: Trace, seed: int | None) -> None:
        super().__init__()
        self.trace = trace
        self.noisy = seed is not None
        self._seed = seed
        self._random = random.Random(seed)
        self._unit, self._smallest = trace.unit, trace.smallest
        self._owned: set[int] = set()
        self._n_choices = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__.rstrip("_"), kwargs or {}
        written = torch_private.written_arguments(op, args, kwargs)
        self._refuse(op, name, written)
        if (op.is_view and name != "lift_fresh") or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        given = _addresses([args, kwargs])
        args, kwargs = _each([args, kwargs], self._widen)
        floats = list(filter(_is_real, _tensors([args, kwargs])))
        if floats and _PRODUCTS.fullmatch(name):
            self._note_product(floats[0].device.type, "convolution" not in name)
        rounds = self.noisy and floats and not _EXACT.fullmatch(name)
        if rounds:
            args, kwargs = self._round_inputs(name, args, kwargs, written)
        result = _each(op(*args, **kwargs), self._widen)
        if rounds and not written:
            result = _each(result, lambda x: self._summed(x, op, name, args, kwargs, floats))
        if floats:
            result = self._choose(name, args, result)
        self._owned |= _addresses(result) - given
        return result

    def _round_inputs(self, name: str, args: Any, kwargs: Any, written: list[Any]) -> Any:
        # One key for all operands, so that equal values stay equal, as under real rounding.
        key, changed = self._random.getrandbits(63), set(map(id, _tensors(written)))

        def rounded(x: Any) -> Any:
            if not _is_real(x):
                return x
            return x.copy_(self._disturbed(x, key)) if id(x) in changed else self._disturbed(x, key)

        args, kwargs = _each([args, kwargs], rounded)
        if "norm_backward" in name:
            # It takes the gradient's mean away in float32, and a constant does not cancel exactly.
            ripple = torch.arange(args[0].numel(), dtype=torch.float64, device=args[0].device)
            ripple = ripple.add_(key % 7).cos_().mul_(min(self._unit, 2.0**-18)).add_(1)
            args = (args[0] * ripple.view(args[0].shape), *args[1:])
        return args, kwargs

    def _refuse(self, op: Any, name: str, written: list[Any]) -> None:
        if "c10d" in op.namespace:
            raise CannotCheck("it communicates with other ranks")
        if op.namespace not in ("aten", "prim", "prims", "profiler"):
            raise CannotCheck(FOREIGN)
        # Attention draws only for dropout, which the real call would have shown.
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            raise CannotCheck(RANDOM)
        if op is torch.ops.aten.view.dtype:
            raise CannotCheck("it reinterprets the bits of a tensor")
        if not _addresses(written) <= self._owned:
            raise CannotCheck("it changes a tensor that is neither its own nor an argument")

    def _widen(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value
        if not (isinstance(dtype, torch.dtype) and (dtype.is_floating_point or dtype.is_complex)):
            return value
        self.trace.dtypes.add(dtype.to_real())
        return value.to(widest(dtype)) if isinstance(value, Tensor) else widest(dtype)

    def _note_product(self, device: str, product: bool) -> None:
        trace = self.trace
        if trace.autocast is not None:
            trace.dtypes.add(trace.autocast)
        elif torch.float32 in trace.dtypes:
            precision = _float32_precision(device, product)
            trace.tf32 = trace.tf32 or precision == "tf32"
            trace.dtypes |= {torch.bfloat16} if precision == "bf16" else set()

    def disturb(self, x: Tensor, unit: float | None = None) -> Tensor:
        """`x` with simulated rounding noise, for code that runs under this mode."""
        with torch_private.unobserved():
            x = self._disturbed(x, unit=unit)
            self._owned |= _addresses(x)
        return x

    def _disturbed(self, x: Tensor, key: int | None = None, unit: Any = None) -> Tensor:
        """`x` with a relative error that is a hash of each value, so no generator is touched."""
        key = self._random.getrandbits(63) if key is None else key
        hashed = (x.detach().resolve_neg().view(torch.int64) * (key | 1)).double()
        x = x * hashed.mul_((self._unit if unit is None else unit) * 2.0**-63).add_(1)
        if self._smallest > 1e-30:
            spacing = self._smallest * (1 + key * 2.0**-63)
            x = x.where(x.abs() > spacing / self._unit, (x / spacing).round_().mul_(spacing))
        return x

    def _summed(self, x: Any, op: Any, name: str, args: Any, kwargs: Any, floats: Any) -> Any:
        """A result, with the error that adding up many terms leaves in it."""
        if not _is_real(x) or not x.numel():
            return x
        if self._seed == 1:
            self.trace.peaks.append(x.abs().nan_to_num_(0, 0).max())
        # The roundings of a sum take a random walk.
        if name == "_embedding_bag_backward":
            return self._disturbed(x, unit=math.sqrt(args[1].numel()) * self._unit)
        if _SCATTERS.fullmatch(name):
            args = _each(args, lambda arg: torch.ones_like(arg) if _is_real(arg) else arg)
            x = self._disturbed(x, unit=op(*args, **kwargs).abs().sqrt() * self._unit)
        if name.startswith("convolution") and x.is_cpu and self.trace.dtype.itemsize < 4:
            # Without oneDNN, the kernel's taps and the batch are added up in 16 bits.
            backward = name.endswith("backward")
            if backward or args[6]:
                terms = max(args[1 + backward].shape[2:].numel(), len(args[0]) * backward)
                x = self._disturbed(x, unit=math.sqrt(terms) * self._unit)
        if name.endswith("mm"):
            growth = math.sqrt(floats[-1].shape[-2])
        elif "upsample" in name:
            # It computes each position in float32.
            growth = 4 * max(x.shape)
        else:
            # Unlike a matrix product, it may add in one long chain, where equal terms drift.
            growth = 4 * math.sqrt(floats[0].numel() / x.numel())
        unit = growth * (2.0**-23 if self._unit > 2.0**-40 else 2.0**-52)
        return self._disturbed(x, unit=unit) if unit > self._unit else x

    def _choose(self, name: str, args: Any, result: Any) -> Any:
        """Repeat the exact run's comparison or sort, as a bad index would crash a GPU job."""
        if _KINKS.fullmatch(name):
            self._as_chosen(args[1] > 0)

        def choose(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return self._as_chosen(x) if isinstance(x, bool | float) else x
            smooth = (x.is_floating_point() or x.is_complex()) and not _STEPS.fullmatch(name)
            return x if smooth else self._as_chosen(x)

        return _each(result, choose)

    def _as_chosen(self, value: Any) -> Any:
        trace = self.trace
        if not self.noisy:
            trace.choices.append(value.clone() if isinstance(value, Tensor) else value)
            return value
        if self._n_choices == len(trace.choices):
            raise CannotCheck(OTHER_PATH)
        chosen = trace.choices[self._n_choices]
        self._n_choices += 1
        if not isinstance(value, Tensor):
            return chosen
        trace.unstable = trace.unstable or not torch.equal(value, chosen)
        return value.copy_(chosen) if value.shape == chosen.shape else chosen.clone()
