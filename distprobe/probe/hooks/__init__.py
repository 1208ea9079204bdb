"""Hooks on modules and tensors that leave the job's results and copies unchanged."""
