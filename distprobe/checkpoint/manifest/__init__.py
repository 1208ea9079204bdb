"""Manifests: the hashes and statistics of a checkpoint's files and tensors."""
