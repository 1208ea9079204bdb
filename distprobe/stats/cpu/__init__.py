"""The Numba kernel, for strided tensors in host memory. `run` is the way in."""
