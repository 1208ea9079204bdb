# Weights after the step minus weights before.
updates:
  steps: null
  ranks: null
  include: null
  exclude: null
