"""The built-in jobs: train, evaluate, generate, tokens and ops."""
