# Gradients as the optimizer step begins.
grads:
  steps: null
  ranks: null
  include: null
  exclude: null
