# Preset: cheap enough for every step of a long job. The pulse, samples and timing on every step, and
# everything in health on the first steps and then ever more seldom.
monitor:
  steps: null
  ranks: null
  include: null
  exclude: null
