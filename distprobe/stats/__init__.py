"""One pass over a tensor."""
