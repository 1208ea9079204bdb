"""Rules about what a model's output depends on, from the rows of the `preflight` probe."""
