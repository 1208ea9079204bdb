# One row a step: the time of each phase, the batch's size, and host and device memory.
timing:
  steps: null
  ranks: null
  include: null
  exclude: null
