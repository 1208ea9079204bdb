"""A reader for each file format. Each finds where the tensors' bytes lie, and runs no code."""
