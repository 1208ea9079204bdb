"""Compares each variant of the Triton kernel with plain torch, before it is first used."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from distprobe.stats import fallback, result, torch_kernel, transfer
from distprobe.stats.gpu import launch
from distprobe.stats.gpu import plan as gpu_plan
from distprobe.stats.gpu.launch import Launch, Variant
from distprobe.stats.pieces import Piece, Region

ATTEMPTS = 3  # on a device, before Triton is given up
_ROUNDED = ("mean", "abs_mean", "std", "rms", "l2", "sketch")

_passed: set[Variant] = set()
_failures: Counter[torch.device] = Counter()


class WrongResultError(ArithmeticError):
    """The kernel ran, and disagreed with plain torch."""


def passes(variant: Variant) -> bool:
    """Whether the variant may be launched. An out-of-memory error is raised, and forgotten."""
    if variant in _passed:
        return True
    device = variant.device
    if _failures[device] >= ATTEMPTS:
        return False
    try:
        with _aside(device):
            _check(variant)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        _failures[device] += ATTEMPTS if isinstance(error, WrongResultError | ImportError) else 1
        if _failures[device] >= ATTEMPTS:
            remedy = "check that Triton is installed and that torch.compile works on this machine"
            fallback.give_up(f"Triton kernel failed its check on {device}", error, remedy)
        return False
    _passed.add(variant)
    return True


@contextlib.contextmanager
def _aside(device: torch.device) -> Iterator[None]:
    """Use a stream of our own, so that the check waits for none of the job's work."""
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        yield


def _check(variant: Variant) -> None:
    """Raise unless Triton agrees with the torch kernel, on a dense tile and on a strided shard."""
    device, dtype, scaled, options = variant
    random, scale = np.random.default_rng(0), 3.0 if scaled else None
    raw = random.integers(0, 2 if dtype is torch.bool else 256, (5, 37, dtype.itemsize), np.uint8)
    arbitrary = torch.from_numpy(raw).view(dtype).view(5, 37)
    ordinary = torch.from_numpy(random.integers(-99 * dtype.is_signed, 100, 512)).float().to(dtype)
    samples = (
        Piece(ordinary, Region((2**41,), (((2**40, 512),),)), scale),
        # A job that flushes subnormals on the CPU would scale those of random bits differently.
        Piece(arbitrary, Region((2**34, 99), (((2**33, 5),), ((5, 37),))), scale and 1.0),
    )
    for sample in samples:
        tensor = transfer.upload(sample.tensor.view(torch.uint8), device)
        plan = gpu_plan.plan(
            sample.tensor.shape, sample.tensor.stride(), dtype.itemsize, sample.region
        )
        assert plan is not None
        found = launch.launch(Launch(variant, [plan]), (tensor.data_ptr(),), sample.scale)
        got = result.from_accumulator(transfer.to_host(found).read(), options)
        expected = result.from_accumulator(torch_kernel.reduce(sample, options).numpy(), options)
        for name, value in vars(expected).items():
            if not _close(getattr(got, name), value, rounded=name in _ROUNDED):
                raise WrongResultError(f"its {name} of a {dtype} tensor is wrong")


def _close(found: Any, expected: Any, rounded: bool) -> bool:
    if found == expected or not rounded:
        return found == expected
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max()
    return np.allclose(found, expected, rtol=1e-6, atol=1e-6 * scale)
