"""Rules about checkpoints, and about the attempts that resume from them."""
