"""What `distprobe watch` does with each look at a run."""
