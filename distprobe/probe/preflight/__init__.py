"""The `preflight` probe: reruns a model with part of its batch changed, and sees what moves."""
