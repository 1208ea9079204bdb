# Each rank's own gradients, before reduction.
local_grads:
  steps: null
  ranks: null
  include: null
  exclude: null
