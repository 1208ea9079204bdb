"""The Triton kernel, for strided CUDA tensors. `run` is the way in."""
