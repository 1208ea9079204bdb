"""The `reference` probe, which checks modules and optimizers against a rerun in float64."""
