# Preset: every probe but reference.
all:
  steps: null
  ranks: null
  include: null
  exclude: null
