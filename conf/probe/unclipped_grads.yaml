# Gradients after their reduction and before clipping.
unclipped_grads:
  steps: null
  ranks: null
  include: null
  exclude: null
