"""The built-in model and the jobs that run it."""
