"""Records what the ranks held at each save, for the merge to compare with the files."""
