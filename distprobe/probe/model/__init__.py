"""Inspects a model: its names, weights, layouts, ranks and optimizers."""
