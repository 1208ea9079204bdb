"""`distprobe diff`: pairs the tensors of two checkpoints and measures how they differ."""
