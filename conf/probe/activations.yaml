# Module outputs: the repeated blocks, or what include names.
activations:
  steps: null
  ranks: null
  include: null
  exclude: null
