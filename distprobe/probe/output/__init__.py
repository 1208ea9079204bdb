"""Turns tensors into rows, and writes them into the run folder on a background thread."""
