# Each sample's loss and number of labels.
samples:
  steps: null
  ranks: null
  include: null
  exclude: null
