# A few rows a step: the gradient norm and the blocks' outputs, pooled. Each tensor's own rows are
# written only around a NaN, Inf or spike.
pulse:
  steps: null
  include: null
  exclude: null
