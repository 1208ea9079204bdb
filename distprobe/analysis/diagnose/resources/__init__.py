"""Rules about time and memory, which read the rows of the timing probe."""
