"""Where two runs part, and how far apart each tensor is at each step."""
