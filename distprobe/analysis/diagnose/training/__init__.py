"""Rules about the training loop: its data, its initialisation, and parameters that do not learn."""
