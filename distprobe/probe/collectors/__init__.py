"""The probes. Each reads one kind of tensor at the right moment of a step."""
