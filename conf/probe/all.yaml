# Preset: every probe but reference, preflight, operators and pulse.
all:
  steps: null
  ranks: null
  include: null
  exclude: null
