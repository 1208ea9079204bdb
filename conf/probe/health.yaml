# Preset: what distprobe diagnose needs.
health:
  steps: null
  ranks: null
  include: null
  exclude: null
