# How the job is put together, from an attempt's first steps: its loader, labels, objective, module
# modes, optimizer, scheduler and initial state. It writes facts in the rank's record, and no rows.
setup:
  steps: null
  ranks: null
