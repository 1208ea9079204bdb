# The built-in GPT. A built-in checkpoint brings its own sizes.
n_layers: 4
n_heads: 8
dim: 64
context: 64
