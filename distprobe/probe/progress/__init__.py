"""Where a rank is in its step: the `timing` probe, and the stacks that a stalled rank writes."""
