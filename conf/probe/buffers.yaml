# Buffers, as the step's forward used them.
buffers:
  steps: null
  ranks: null
  include: null
  exclude: null
