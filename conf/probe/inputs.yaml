# The root model's arguments.
inputs:
  steps: null
  ranks: null
  include: null
  exclude: null
