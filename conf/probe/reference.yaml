# Float64 recomputations, and the error against them.
reference:
  steps: null
  ranks: null
  include: null
  exclude: null
