"""The merge step's comparison of saved checkpoints with the weights that the ranks held."""
