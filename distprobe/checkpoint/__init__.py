"""Safe checkpoint readers, manifests, verify and diff."""

from distprobe.checkpoint.load import load_tensors

__all__ = ["load_tensors"]
