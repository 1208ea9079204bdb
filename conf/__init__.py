"""Hydra configuration of the entrypoints."""
