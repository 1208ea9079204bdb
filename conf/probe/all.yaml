# Preset: every probe but reference, pulse and preflight.
all:
  steps: null
  ranks: null
  include: null
  exclude: null
