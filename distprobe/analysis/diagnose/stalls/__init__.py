"""Explains a hang from the stacks and collectives that its ranks wrote."""
