"""Finds the models and optimizers of a script that never passes them to `attach`."""
