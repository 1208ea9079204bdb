# Gradients of those outputs.
activation_grads:
  steps: null
  ranks: null
  include: null
  exclude: null
