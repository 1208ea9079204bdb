# Parameters, as the step's forward used them.
params:
  steps: null
  ranks: null
  include: null
  exclude: null
