"""Holds what activation checkpointing computes again against what the forward pass computed."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from distprobe.probe import torch_private
from distprobe.probe.model.wrappers import module_type
from distprobe.probe.output.recorder import quietly
from distprobe.probe.setup.facts import Fact

_VALUES, _MOST_CALLS, _MOST_COMPARED = 256, 2048, 48


def _sample(output: Tensor) -> Tensor:
    places = torch.arange(0, n := output.numel(), n // _VALUES | 1, device=output.device)
    return output.take(places).float()


class Recomputation:
    """Follows one step up to the end of its first backward pass."""

    def __init__(self) -> None:
        self._on, self._n_calls = True, 0
        self._first: dict[tuple[str, torch.Size, torch.device], list[Tensor]] = defaultdict(list)
        # The modules of which some call was not kept.
        self._incomplete: set[str] = set()
        self._compared: dict[str, tuple[str, Tensor]] = {}

    def saw(self, name: str, module: nn.Module, output: Tensor) -> None:
        if not self._on:
            return
        key = name, output.shape, output.device
        if not torch_private.in_backward():
            if torch.is_grad_enabled() or torch_private.in_autograd_function():
                self._keep(key, output)
        elif key in self._first and name not in self._incomplete and name not in self._compared:
            if len(self._compared) < _MOST_COMPARED and torch_private.is_recomputing():
                with quietly():
                    # A module may have run several times, and any one of those may be repeated.
                    earlier = torch.stack(self._first[key])
                    apart = (earlier - _sample(output)).norm(dim=1) / earlier.norm(dim=1)
                    self._compared[name] = module_type(module), apart.min()

    def _keep(self, key: tuple[str, torch.Size, torch.device], output: Tensor) -> None:
        self._n_calls += 1
        if self._n_calls > _MOST_CALLS:
            self._incomplete.add(key[0])
        else:
            with quietly():
                self._first[key].append(_sample(output))

    def backward_ended(self) -> None:
        self._on = False
        self._first.clear()

    def fact(self) -> Fact | None:
        """How far each module's second output is from its first, in the order of recomputation."""
        if not self._compared:
            return None
        types, gaps = zip(*self._compared.values(), strict=True)
        fact: Fact = {"names": list(self._compared), "types": list(types)}
        return fact | {f"{n}.apart": gap for n, gap in enumerate(gaps)}
