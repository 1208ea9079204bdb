"""Small multi-rank jobs, healthy and with planted faults, that `diagnose` is scored on."""
