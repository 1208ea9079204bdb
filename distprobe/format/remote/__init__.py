"""Runs at a URL, such as `s3://bucket/run`."""
