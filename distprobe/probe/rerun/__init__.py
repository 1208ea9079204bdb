"""The `reference` probe: modules and optimizers held against a float64 rerun."""
