"""Follows the job's steps, and tells the collectors what they need to know of each."""
