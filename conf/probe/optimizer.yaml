# Optimizer state after the step.
optimizer:
  steps: null
  ranks: null
  include: null
  exclude: null
