"""Where each of DeepSpeed's optimizers keeps a parameter's gradient and state."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from distprobe.probe.model import zero
from distprobe.probe.model.layouts import FlatRange
from distprobe.probe.model.optimizers import state_of
from distprobe.probe.model.weights import Placed, Weight
from distprobe.probe.step.update import Storage
from distprobe.probe.trainers.master_weights import Master, MasterStorage


class EngineStorage(Storage):
    """A bare torch optimizer, whose gradients the engine reduces once `backward` has returned."""

    trainer_reduces = True


class WrapperStorage(MasterStorage):
    """One of DeepSpeed's own optimizers, `wrapper`, which unscales and clips as it steps."""

    def __init__(self, optimizer: Any, wrapper: Any) -> None:
        super().__init__(optimizer)
        self.wrapper = wrapper
        self.masters = {id(parameter): master for parameter, master in self._find_masters()}
        self._copies_are_done = False

    def _find_masters(self) -> Iterator[tuple[Any, Master]]:
        raise NotImplementedError

    @cached_property
    def states(self) -> Any:  # type: ignore[override]
        # With part of its state offloaded, ZeRO 3 has a second torch optimizer for the rest.
        second = getattr(self.wrapper, "backup_optimizer", None)
        return dict(state_of(self.optimizer)) | ({} if second is None else dict(second.state))

    def _offloaded(self, weight: Weight) -> Placed | None:
        device = weight.held().device
        if not self._copies_are_done and device.type != "cpu":
            # Gradients are copied to the host in the background. The step waits for them too.
            torch.accelerator.synchronize(device)
            self._copies_are_done = True
        return self.cut(weight, self.masters[id(weight.held())].tensor.grad)


class _Unpartitioned(WrapperStorage):
    """fp16 or bf16 without ZeRO. A group has one master, or each parameter has its own."""

    def _find_masters(self) -> Iterator[tuple[Any, Master]]:
        groups = zip(self.wrapper.fp16_groups, self.optimizer.param_groups, strict=True)
        for parameters, group in groups:
            offset = 0
            for position, parameter in enumerate(parameters):
                if hasattr(self.wrapper, "fp32_groups_flat"):
                    yield parameter, Master(group["params"][0], offset, None, group)
                    offset += parameter.numel()
                else:
                    yield parameter, Master(group["params"][position], 0, None, group)


class _GroupPartitions(WrapperStorage):
    """ZeRO 1 and 2. Each group is laid end to end and cut evenly, across its parameters."""

    def _find_masters(self) -> Iterator[tuple[Any, Master]]:
        wrapper = self.wrapper
        groups = wrapper.bit16_groups if hasattr(wrapper, "bit16_groups") else wrapper.bf16_groups
        for index, parameters in enumerate(groups):
            group, ranks = self.optimizer.param_groups[index], wrapper.real_dp_process_group[index]
            place = ranks.rank(), ranks.size()
            for parameter in parameters:
                offset, part = 0, FlatRange(0, 0, *place)
                if (mapping := parameter._hp_mapping) is not None:
                    offset, own = mapping.hp_fragment_address.start, mapping.lp_fragment_address
                    part = FlatRange(own.start, own.numel, *place)
                yield parameter, Master(group["params"][0], offset, part, group)

    def gradient(self, weight: Weight) -> Placed | None:
        wrapper, parameter = self.wrapper, weight.held()
        if getattr(wrapper, "cpu_offload", False):
            return self._offloaded(weight)
        if (mapping := parameter._hp_mapping) is None:
            dtype = getattr(wrapper, "gradient_accumulation_dtype", None) or wrapper.grad_acc_dtype
            return self.nothing(weight, dtype)
        if (gradients := mapping.gradient_dict.get(mapping.param_group_index)) is None:
            return None
        values, own = gradients[parameter._index_in_param_group], mapping.lp_fragment_address
        start = own.start if values.numel() == parameter.numel() else 0
        return self.place(weight, values.detach().reshape(-1).narrow(0, start, own.numel))


class _ParameterPartitions(WrapperStorage):
    """ZeRO 3. Each parameter is cut evenly, and a sub-group's parts are laid end to end."""

    def _find_masters(self) -> Iterator[tuple[Any, Master]]:
        wrapper = self.wrapper
        self._positions: dict[int, tuple[int, int]] = {}
        for index, parameters in enumerate(wrapper.fp16_groups):
            tensor = wrapper.fp32_partitioned_groups_flat[index]
            group = self.optimizer.param_groups[wrapper.sub_group_to_group_id[index]]
            offset = 0
            for position, parameter in enumerate(parameters):
                self._positions[id(parameter)] = index, position
                yield parameter, Master(tensor, offset, zero.partition_range(parameter), group)
                offset += parameter.partition_numel()

    def place(self, weight: Weight, values: torch.Tensor) -> Placed:
        return values, weight.layout

    def gradient(self, weight: Weight) -> Placed | None:
        if self.wrapper.offload_optimizer:
            return self._offloaded(weight)
        index, position = self._positions[id(weight.held())]
        if (gradients := self.wrapper.averaged_gradients.get(index)) is None:
            return None
        length = zero.partition_range(weight.held()).length
        return self.place(weight, gradients[position].detach()[:length])


_STORAGES: dict[str, type[WrapperStorage]] = {
    "FP16_Optimizer": _Unpartitioned,
    "FP16_UnfusedOptimizer": _Unpartitioned,
    "BF16_Optimizer": _GroupPartitions,
    "DeepSpeedZeroOptimizer": _GroupPartitions,
    "DeepSpeedZeroOptimizer_Stage3": _ParameterPartitions,
}


def storage_class(wrapper: Any) -> type[WrapperStorage] | None:
    """The storage that reads this optimizer of DeepSpeed's, if it is of a known class."""
    names = (kind.__name__ for kind in type(wrapper).__mro__)
    return next((_STORAGES[name] for name in names if name in _STORAGES), None)
