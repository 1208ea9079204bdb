"""Hooks that turn the tensors of a running job into rows."""
