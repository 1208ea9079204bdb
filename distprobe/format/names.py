"""Tensor names as the unwrapped model has them, and the names of files that hold weights."""

import re

# These never name a user's own module. `module` can, so only a leading one is dropped.
WRAPPER_PARTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
WEIGHT_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp")


def unwrapped(name: str) -> str:
    """`name` without the parts that DDP, FSDP, torch.compile and checkpoint wrappers add."""
    name = ".".join(part for part in name.split(".") if part not in WRAPPER_PARTS)
    return re.sub(r"^(module\.)+", "", name)
