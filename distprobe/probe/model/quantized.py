"""The values that bitsandbytes' and torchao's quantised weights stand for."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from distprobe.probe.model.weights import Placed, Weight

# The slot of a row that describes the bytes of a weight whose codes could not be decoded.
PACKED = "packed"


def _four_bit_state(weight: Weight) -> Any:
    """FSDP replaces a 4-bit parameter by an ordinary one, and then only its module has this."""
    holders = [weight.held(), weight.owner() if weight.attribute == "weight" else None]
    states = (vars(holder).get("quant_state") for holder in holders if holder is not None)
    return next((state for state in states if state is not None), None)


def _row_scales(weight: Weight) -> Tensor | None:
    """LLM.int8's largest magnitude of each row. The first forward moves it to the module."""
    if getattr(weight.held(), "dtype", None) is not torch.int8:
        return None
    holders = (weight.held(), getattr(weight.owner(), "state", None))
    scales = (getattr(holder, "SCB", None) for holder in holders)
    return next((scale for scale in scales if scale is not None), None)


def is_torchao(stored: Tensor) -> bool:
    """Whether this is one of torchao's tensors, which keep their codes and scales inside."""
    return type(stored).__module__.startswith("torchao.")


def is_quantized(weight: Weight, stored: Tensor) -> bool:
    """Whether `stored`, this rank's part of `weight`, holds codes in place of its values."""
    if weight.trainable():
        return False
    if is_torchao(stored):
        return True
    return _four_bit_state(weight) is not None or _row_scales(weight) is not None


def saved_parts(weight: Weight, stored: Tensor) -> dict[str, Tensor]:
    """By their names in a file, the scales and other tensors that a quantised weight brings."""
    parts: dict[str, Any] = {}
    if is_torchao(stored):
        parts = {name: getattr(stored, name) for name in stored.__tensor_flatten__()[0]}  # type: ignore[attr-defined]
    elif (scales := _row_scales(weight)) is not None:
        return {weight.name.removesuffix(weight.attribute) + "SCB": scales}
    elif (state := _four_bit_state(weight)) is not None:
        parts = state.as_dict(packed=True)
    return {f"{weight.name}.{name}": part for name, part in parts.items()}


def decode(weight: Weight, stored: Placed) -> tuple[Placed, str]:
    """A new tensor of a quantised weight's values, and the slot for its row."""
    codes, layout = stored
    if is_torchao(codes):
        read = getattr(codes, "get_original_weight", codes.dequantize)
        return (read(), layout), ""
    codes = codes.data
    # A shard of the codes does not line up with the scales, which are kept whole.
    if layout.region is None and layout.global_shape is None:
        if (scales := _row_scales(weight)) is not None and len(scales) == len(codes):
            return (codes * (scales.to(codes.device)[:, None] / 127), layout), ""
        state = _four_bit_state(weight)
        whole = state is not None and codes.nbytes == (math.prod(state.shape) + 1) // 2
        # For inference on some processors, bitsandbytes puts the codes in another order.
        if whole and not getattr(state, "packing_format_for_cpu", False):
            values = sys.modules["bitsandbytes.functional"].dequantize_4bit(codes, state)
            return (values, layout), ""
    return (codes.reshape(-1).view(torch.uint8), weight.topology.local), PACKED
