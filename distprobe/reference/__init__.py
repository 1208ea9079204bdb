"""Float64 references for fused operations."""
