"""Opens a whole checkpoint, of any number of files, and reads its tensors."""
