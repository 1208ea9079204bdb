"""Safe checkpoint readers, manifests, verify and diff."""
