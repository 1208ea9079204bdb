"""A run's report: one HTML file that opens with no server and no network."""
