"""The tests' name for `harness.ranks.run_ranks`, which runs a function on real gloo ranks."""

from harness.ranks import run_ranks

__all__ = ["run_ranks"]
