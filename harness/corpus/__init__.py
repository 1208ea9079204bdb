"""Training faults from public bug reports, each with a healthy twin, and healthy jobs."""
