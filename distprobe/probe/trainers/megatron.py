"""Megatron-Core's optimizers and pipeline schedules."""

import weakref
from collections.abc import Container, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from distprobe.probe.model.megatron import owned_ranges
from distprobe.probe.model.optimizers import innermost, state_of
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.output.recorder import quietly
from distprobe.probe.step.update import Storage
from distprobe.probe.trainers.adapter import Adapter, Target, Watcher, Watching
from distprobe.probe.trainers.master_weights import Master, MasterStorage, stepping_in_parts

_OPTIMIZERS = "megatron.core.optimizer.optimizer"
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
_DDP = "megatron.core.distributed.distributed_data_parallel:DistributedDataParallel"


def _members(wrapper: Any) -> list[Any]:
    """The optimizers of Megatron's that have parameters, out of a chain or a single one."""
    if hasattr(wrapper, "chained_optimizers"):
        return [member for link in wrapper.chained_optimizers for member in _members(link)]
    return [] if wrapper.is_stub_optimizer else [wrapper]


def _whole_masters(member: Any) -> Iterator[tuple[Any, Master]]:
    """A float32 parameter is its own master."""
    pairs = zip(
        getattr(member, "fp32_from_float16_groups", ()),
        getattr(member, "float16_groups", ()),
        strict=True,
    )
    originals = {id(copy): p for pair in pairs for copy, p in zip(*pair, strict=True)}
    for group in member.optimizer.param_groups:
        for tensor in group["params"]:
            yield originals.get(id(tensor), tensor), Master(tensor, 0, None, group)


def _distributed_masters(member: Any) -> Iterator[tuple[Any, Master]]:
    groups = member.optimizer.param_groups
    # A parameter that lies wholly on other ranks is an empty range of any master.
    anyone = next((tensor for group in groups for tensor in group["params"]), None)
    for parameter, part in owned_ranges(member.buffers).items():
        if (place := member.model_param_group_index_map.get(parameter)) is not None:
            group = groups[place[0]]
            yield parameter, Master(group["params"][place[1]], 0, part, group)
        elif anyone is not None and not part.length:
            yield parameter, Master(anyone, 0, part, {})


def _is_second_copy(weight: Weight) -> bool:
    """Whether this is the last pipeline stage's copy of a tied embedding, which counts once."""
    return bool(getattr(weight.held(), "shared", False))


class MegatronStorage(MasterStorage):
    def __init__(self, optimizer: Any, wrapper: Any) -> None:
        super().__init__(optimizer)
        self._members = _members(wrapper)
        self.masters = {}
        for member in self._members:
            find = _distributed_masters if hasattr(member, "gbuf_ranges") else _whole_masters
            self.masters |= {id(parameter): master for parameter, master in find(member)}

    @cached_property
    def states(self) -> Any:  # type: ignore[override]
        return {k: v for member in self._members for k, v in state_of(member.optimizer).items()}

    def gradient(self, weight: Weight) -> Placed | None:
        if _is_second_copy(weight) or (placed := weight.gradient()) is None:
            return None
        if (part := self.masters[id(weight.held())].part) is None:
            return placed
        # The rest of `main_grad` is left unreduced.
        return self.place(weight, placed[0].view(-1).narrow(0, part.start, part.length))

    def applied(self, stepping: Container[int], weight: Weight) -> Placed | None:
        return None if _is_second_copy(weight) else super().applied(stepping, weight)


def _storage(reference: "weakref.ref[Any]", optimizer: Any) -> Storage:
    wrapper = reference()
    return Storage(optimizer) if wrapper is None else MegatronStorage(optimizer, wrapper)


class Megatron(Adapter):
    name = "megatron"
    # With `calculate_per_token_loss`, the sum of this rank's losses, until the tokens are counted.
    _token_losses: Tensor | None = None

    def watchers(self) -> Mapping[Target, Watcher]:
        kinds = ("MixedPrecisionOptimizer", "FP32Optimizer", "ChainedOptimizer")
        return {
            f"{_SCHEDULES}:forward_step_calc_loss": self._loss,
            f"{_SCHEDULES}:backward_step": self._backward,
            f"{_DDP}.scale_gradients": self._divide_by_tokens,
            f"{_OPTIMIZERS}:MegatronOptimizer.scale_loss": self._scale_loss,
            **{f"{_OPTIMIZERS}:{kind}.step": self._step for kind in kinds},
        }

    def _loss(
        self, model: Any, output: Any, loss_func: Any, config: Any, *_: Any, **__: Any
    ) -> Watching:
        loss, _n_tokens = yield
        # The other stages get their output back, and an evaluation has no graph.
        if loss is output or not isinstance(loss, Tensor) or not loss.requires_grad:
            return
        if not config.calculate_per_token_loss:
            self.events.loss(model, loss, self.source, summed=True)
            return
        with quietly():
            self._token_losses = loss + (0 if self._token_losses is None else self._token_losses)

    def _divide_by_tokens(self, wrapper: Any, scaling_factor: Any) -> Watching:
        total, self._token_losses = self._token_losses, None
        if total is not None:
            # The gradients are summed over the ranks, while the rows of a loss are averaged.
            loss = total * scaling_factor * wrapper.dp_cp_group.size()
            self.events.loss(None, loss, self.source, summed=True)
        yield

    def _backward(
        self,
        input_tensor: Any,
        output_tensor: Any,
        output_tensor_grad: Any,
        model_type: Any = None,
        config: Any = None,
        *_: Any,
        **__: Any,
    ) -> Watching:
        # Only the last stage scales a loss, but every stage's gradients carry the scale.
        scale_loss = getattr(config or model_type, "grad_scale_func", None)
        if hasattr(wrapper := getattr(scale_loss, "__self__", None), "get_loss_scale"):
            self._follow(wrapper)
        yield

    def _scale_loss(self, wrapper: Any, *_: Any, **__: Any) -> Watching:
        # A model with experts asks for the scale in an evaluation too.
        if torch.is_grad_enabled():
            self._follow(wrapper)
        yield

    def _follow(self, wrapper: Any) -> bool:
        """Say where this optimizer keeps things. Returns whether it trains a probed model."""
        members, optimizer = _members(wrapper), innermost(wrapper)
        # Under Megatron's own FSDP, the torch optimizer holds DTensors and is followed as it is.
        settings = (getattr(member, "ddp_config", None) for member in members)
        if not members or any(getattr(each, "use_megatron_fsdp", False) for each in settings):
            return False
        self.events.keeps(None, optimizer, partial(_storage, weakref.ref(wrapper)))
        if not self.events.counts(optimizer):
            return False
        if getattr(members[0], "grad_scaler", None) is not None:
            self.events.scaled(wrapper.get_loss_scale())
        return True

    def _step(self, wrapper: Any, *_: Any, **__: Any) -> Watching:
        self._token_losses = None
        if self._follow(wrapper):
            self.events.gradients_reduced(innermost(wrapper))
            with stepping_in_parts(self.events, None, innermost(wrapper)):
                yield
