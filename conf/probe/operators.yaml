# Each torch operator, forward and backward. With no steps given, it takes the first.
operators:
  steps: null
  ranks: null
  include: null
  exclude: null
