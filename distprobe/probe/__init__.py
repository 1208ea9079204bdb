"""Hooks that turn the tensors of a running job into rows."""

# Before pyarrow: its wheel loads the system's C++ library, which conda's torch finds too old.
import torch  # noqa: F401
