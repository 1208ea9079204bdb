"""Float64 references for fused operations."""

from distprobe.reference.functions import (
    adamw_step,
    attention,
    gelu,
    layer_norm,
    linear,
    matmul,
    permute_reshape,
    rms_norm,
    rotary_embedding,
    scaled_masked_softmax,
    swiglu,
)
from distprobe.reference.registry import register_reference

__all__ = [
    "adamw_step",
    "attention",
    "gelu",
    "layer_norm",
    "linear",
    "matmul",
    "permute_reshape",
    "register_reference",
    "rms_norm",
    "rotary_embedding",
    "scaled_masked_softmax",
    "swiglu",
]
