# Reruns of the first batch with parts of it changed, to see what the output depends on.
preflight:
  steps: null
  ranks: null
  include: null
  exclude: null
