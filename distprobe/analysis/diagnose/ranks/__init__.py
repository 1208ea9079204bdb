"""Rules about ranks: replicas that differ, bad reductions, outliers, and ranks that stopped."""
