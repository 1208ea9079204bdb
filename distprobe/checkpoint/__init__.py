"""Safe checkpoint readers, manifests, verify and diff."""

from distprobe.checkpoint.read.load import load_tensors

__all__ = ["load_tensors"]
